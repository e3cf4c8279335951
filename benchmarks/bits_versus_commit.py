"""Checks that every family gives the same bits here as in another installation of Ritorno.

Both run tiny random checkpoints in each weight format, and this one with its passes on and off.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import print_table

sys.path.append(str(Path(__file__).parents[1]))
from ritorno.models.registry import FAMILIES
from tests.support import vision
from tests.support.checkpoints import random_prompt, save_tiny_checkpoint

# It prints a digest of the best 20 log probabilities at every position, or null for a refusal.
_PROGRAM = """
import hashlib, json, sys
from ritorno import LLM, SamplingParams
for folder, flags, prompts, chat in json.load(sys.stdin):
    try:
        limits = {"num_gpu_blocks_override": 64, "max_num_batched_tokens": 77, "max_num_seqs": 4}
        llm = LLM(folder, **limits, **flags)
    except Exception:
        print("null")
        continue
    params = SamplingParams(max_tokens=40, seed=1, logprobs=20, prompt_logprobs=20, ignore_eos=True)
    results = llm.generate(prompts, params) + (llm.chat(chat, params) if chat else [])
    seen = repr([(one.prompt_logprobs, one.outputs[0].logprobs) for one in results])
    print(json.dumps(hashlib.sha256(seen.encode()).hexdigest()))
"""
_FORMATS = [{"dtype": name} for name in ("float32", "float16", "bfloat16")]
_FORMATS += [{"quantization": name} for name in ("fp8", "int8", "int4")]
_WINDOWS = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}


def digests(python: str, jobs: list[tuple], **more: object) -> list[str | None]:
    text = json.dumps([(folder, flags | more, *rest) for folder, flags, *rest in jobs])
    ended = subprocess.run([python, "-c", _PROGRAM], input=text, capture_output=True, text=True)
    ended.check_returncode()
    return [json.loads(line) for line in ended.stdout.splitlines()]


def compare(family: str, folder: Path, other_python: str) -> str:
    chat = vision.asking(vision.picture(80, 56)) if family in vision.VISION_FAMILIES else None
    if family in ("idefics3", "qwen2_5_vl"):
        vision.save_tiny_vision_checkpoint(folder, family)
    else:
        has_windows = family in ("mistral", "qwen2", "qwen3", "qwen3_moe")
        save_tiny_checkpoint(folder, family, **(_WINDOWS if has_windows else {}))
    prompts = [random_prompt(length) for length in (1, 23, 150)]
    jobs = [(str(folder), flags, prompts, chat) for flags in _FORMATS]
    theirs, ours = digests(other_python, jobs), digests(sys.executable, jobs)
    unfused = digests(sys.executable, jobs, compilation_config={"passes": False})
    if not all(ours) or ours != unfused:
        return "different"
    return "the same" if ours == theirs else "different" if any(theirs) else "not in the other"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python", help="the interpreter of the other installation")
    options, rows = parser.parse_args(), []
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append((family, compare(family, Path(folder), options.other_python)))
    print_table(["family", f"bits in {len(_FORMATS)} formats"], rows)
    sys.exit(any(verdict == "different" for _, verdict in rows))


if __name__ == "__main__":
    main()
