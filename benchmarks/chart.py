"""Draws docs/speed.svg from the float32 table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"


def main():
    section = (DOCS / "performance.md").read_text().split("## float32")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (\d) \|.*\*\*([\d.]+)\*\*", section)
    ratios = {(model, int(threads)): float(ratio) for model, threads, ratio in rows}
    models = list(dict.fromkeys(model for model, _ in ratios))
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "neo", "font.family": "sans-serif"})
    axes = (figure := Figure((7.5, 5.8), layout="constrained")).subplots()
    for threads, shift, colour in ((1, -0.2, "#1f5fa8"), (2, 0.2, "#8fb8e6")):
        values = [ratios[model, threads] for model in models]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(np.arange(len(models)) + shift, values, 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(models)), models)
    axes.set_xlabel("Speed over the faster of ONNX Runtime and OpenVINO (float32; 1 is a tie)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
