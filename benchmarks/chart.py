"""Draws docs/peers.svg from the table of peers in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
HEADING = "| work | Ritorno | llama.cpp | ratio | OpenVINO | ratio |"
PEERS = {"llama.cpp": (3, "#2b6cb0"), "OpenVINO GenAI": (5, "#dd8b2e")}  # Column and colour.
BAR = 0.36


def table_rows() -> list[list[str]]:
    table = (DOCS / "performance.md").read_text().split(HEADING)[1].split("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.strip().splitlines()[1:]]


def main() -> None:
    rows = table_rows()
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    for number, (peer, (column, colour)) in enumerate(PEERS.items()):
        ratios = [[*map(float, re.findall(r"[\d.]+", row[column]))] for row in rows]
        axes.barh(
            [at + (number - 0.5) * BAR for at in range(len(rows))],
            [median for median, _, _ in ratios],
            BAR,
            xerr=[*zip(*((mid - low, high - mid) for mid, low, high in ratios), strict=True)],
            color=colour,
            label=f"against {peer}",
        )
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlabel("Ritorno's speed as a multiple of the peer's: median and range")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(PEERS), frameon=False)
    figure.savefig(DOCS / "peers.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
