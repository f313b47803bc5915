"""Draws a plot from the `--json` file of `twin8 bench` or of examples/train_llama.py."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {"twin8": "#1f6feb", "Triton": "#d29922", "torch.compile": "#8b949e", "eager": "#484f58"}
RECIPES = {
    "bf16": "black",
    "rowwise": "#1f6feb",
    "tensorwise": "#d29922",
    "delayed": "#2da44e",
    "blockwise": "#cf222e",
}
STEPS_A_POINT = 10


def draw_cast_transpose(report: dict[str, Any]) -> plt.Figure:
    rows = [row for row in report["results"] if "Triton" in row["us"]]
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (name, colour) in enumerate(COLOURS.items()):
        speeds = [row["us"]["copy"] / row["us"][name] for row in rows]
        axes.bar([i + 0.2 * place for i in range(len(rows))], speeds, 0.2, label=name, color=colour)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    shapes = ["{}x{}".format(*row["shape"]) for row in rows]
    axes.set_xticks([i + 0.3 for i in range(len(rows))], shapes)
    axes.set_ylabel("speed, where a copy is 1")
    axes.set_title(f"Cast-transpose, bf16 to e4m3, {report['machine']['device'].split(', ')[1]}")
    return figure


def draw_losses(report: dict[str, Any]) -> plt.Figure:
    """The report must include bf16."""
    figure, (whole, relative) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    baseline = smoothed(report["recipes"]["bf16"]["losses"])
    steps = [STEPS_A_POINT * (i + 1) for i in range(len(baseline))]
    for name, run in report["recipes"].items():
        losses = smoothed(run["losses"])
        whole.plot(steps, losses, label=name, color=RECIPES[name], linewidth=1)
        gaps = [100 * (loss / base - 1) for loss, base in zip(losses, baseline, strict=True)]
        relative.plot(steps, gaps, color=RECIPES[name], linewidth=1)
    whole.set(xlabel="step", ylabel=f"loss, mean of {STEPS_A_POINT} steps")
    relative.set(xlabel="step", ylabel="% above bf16")
    figure.suptitle(f"Training a small Llama, {report['device']}")
    return figure


def smoothed(losses: list[float]) -> list[float]:
    starts = range(0, len(losses), STEPS_A_POINT)
    return [statistics.fmean(losses[start : start + STEPS_A_POINT]) for start in starts]


def main(report_path: Path) -> None:
    report = json.loads(report_path.read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "twin8"}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    name, draw = (
        ("loss", draw_losses) if "recipes" in report else ("cast-transpose", draw_cast_transpose)
    )
    figure = draw(report)
    figure.legend(loc="outside lower center", ncols=len(RECIPES), frameon=False)
    figure.savefig(Path(__file__).with_name(f"{name}.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
