"""Draws cast-transpose.svg: python docs/plot.py REPORT.json, from `twin8 bench --json`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"twin8": "#1f6feb", "Triton": "#d29922", "torch.compile": "#8b949e", "eager": "#484f58"}


def draw(report_path: Path) -> None:
    report = json.loads(report_path.read_text())
    rows = [row for row in report["results"] if "Triton" in row["us"]]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "twin8"}
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (name, colour) in enumerate(COLOURS.items()):
        speeds = [row["us"]["copy"] / row["us"][name] for row in rows]
        axes.bar([i + 0.2 * place for i in range(len(rows))], speeds, 0.2, label=name, color=colour)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    shapes = ["{}x{}".format(*row["shape"]) for row in rows]
    axes.set_xticks([i + 0.3 for i in range(len(rows))], shapes)
    axes.set_ylabel("speed, where a copy is 1")
    axes.set_title(f"Cast-transpose, bf16 to e4m3, {report['machine']['device'].split(', ')[1]}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).with_name("cast-transpose.svg"), metadata={"Date": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
