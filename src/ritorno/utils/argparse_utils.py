"""The parser that vLLM's programs add `EngineArgs` to."""

import argparse
import re
import sys
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It takes underscores for dashes in a flag's name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def dashed(word: str) -> str:
            return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)

        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([*map(dashed, words)], namespace)
