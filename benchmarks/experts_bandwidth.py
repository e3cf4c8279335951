"""One stream of a mixture of experts, against what memory bandwidth allows its active weights."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from harness import Hardware, active_weight_bytes, alternate, engine_for, print_table, ratio
from random_checkpoint import write_config

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches

DECODED_TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config("granite-64-experts", Path(folder))
        engine = engine_for(folder, load_format="dummy")
    hardware, batches = Hardware(), RandomBatches(engine)
    active = active_weight_bytes(engine)

    def decode() -> float:
        params = SamplingParams(
            max_tokens=DECODED_TOKENS + 1
        )  # Sampled, so that the routing varies.
        return DECODED_TOKENS / batches.run(1, 1, params).decode_seconds

    sides = {"ours": decode, "allowed": lambda: hardware.bytes_per_second() / active}
    ours, allowed = alternate(sides, options.rounds).values()
    print(f"64 experts, 6 active, on {hardware.describe()}; tokens a second\n")
    print_table(
        ["active weights, MB", "Ritorno", "memory allows", "ratio"],
        [
            [
                f"{active / 1e6:.0f}",
                f"{median(ours):.1f}",
                f"{median(allowed):.1f}",
                ratio(ours, allowed),
            ]
        ],
    )


if __name__ == "__main__":
    main()
