"""The figures of the learning suite and of the centering experiment."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Curve, Record

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {"uncorrected": "#D55E00", "TIS": "#E69F00", "centering": "#0072B2", "both": "#009E73"}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "covey",
}
_MOST_POINTS = 50
_METHODS = {
    "default": ("covey's defaults", "#0072B2"),
    "constant": ("covey, constant rate", "#E69F00"),
    "TRL": ("TRL, with the same rate and batch", "#D55E00"),
}


def draw_learning(arranged: dict[str, dict[str, list[Curve]]], path: Path) -> None:
    """A panel for each task, with each method's mean and range over seeds."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 2.8), layout="constrained", facecolor="white")
        panels = figure.subplots(1, len(arranged), sharey=True)
        for panel, (task, methods) in zip(panels, arranged.items(), strict=True):
            for method, seeds in methods.items():
                if seeds:
                    label, colour = _METHODS[method]
                    accuracy = np.array([each.accuracy for each in seeds])
                    _band(panel, seeds[0].seconds, accuracy, colour, label)
            panel.set(title=task, xlabel="seconds of training")
            panel.grid(axis="y", color="0.9")
        panels[0].set(ylabel="held-out accuracy", ylim=(0, 1))
        legend = max(panels, key=lambda each: len(each.lines)).get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_centering(arranged: dict[float, dict[str, list[Record]]], path: Path) -> None:
    """A row for each noise. Its own white ground keeps it legible on a dark page."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, 2.5 * len(arranged)), layout="constrained", facecolor="white")
        axes = figure.subplots(len(arranged), 2, squeeze=False, sharey=True, width_ratios=[2, 1.1])
        for (left, right), (noise, methods) in zip(axes, arranged.items(), strict=True):
            gap = np.mean([run["gap/abs_mean"][0] for runs in methods.values() for run in runs])
            left.set(title=f"Training reward, noise {noise:g} (first gap {gap:.2f})", xlabel="step")
            right.set(title="Final held-out reward, clean model", xlim=(-0.5, len(methods) - 0.5))
            for method, runs in methods.items():
                _curve(left, method, np.array([run["reward"] for run in runs]))
                held_out = [run["held_out"] for run in runs]
                right.plot([method] * len(runs), held_out, "o", color=_COLOURS[method], alpha=0.7)
            for panel in (left, right):
                panel.grid(axis="y", color="0.9")
        axes[0, 0].set_ylim(bottom=0)
        axes[0, 0].legend(frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _curve(axes: Axes, method: str, rewards: np.ndarray) -> None:
    """The mean and the range of `rewards` [seeds, steps], with a long run's steps in bins."""
    bins = np.array_split(np.arange(rewards.shape[1]), min(rewards.shape[1], _MOST_POINTS))
    steps = [indices.mean() + 1 for indices in bins]
    binned = np.stack([rewards[:, indices].mean(1) for indices in bins], 1)
    _band(axes, steps, binned, _COLOURS[method], method)


def _band(axes: Axes, x: Any, y: np.ndarray, colour: str, label: str) -> None:
    """The mean of `y` [seeds, points] as a line, and its range as a band."""
    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.plot(x, y.mean(0), color=colour, label=label)
