"""curves.png: accuracy, reward, reply length and entropy over steps."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

PANELS = {
    "reward/accuracy": "Accuracy",
    "reward/mean": "Reward",
    "reply/length": "Reply length (tokens)",
    "entropy": "Entropy (nats a token)",
}


def series(history: list[dict[str, Any]], key: str) -> np.ndarray:
    """Steps and values, (2, N)."""
    points = [(record["step"], record[key]) for record in history if record.get(key) is not None]
    return np.array(points, dtype=float).reshape(-1, 2).T


def trailing_mean(values: np.ndarray, window: int) -> list[float]:
    return [values[max(0, end - window) : end].mean() for end in range(1, len(values) + 1)]


def plot_curves(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")  # no pyplot, so no display is needed
    panels = figure.subplots(2, 2, sharex=True).flatten()
    for axes, (key, title) in zip(panels, PANELS.items(), strict=True):
        steps, values = series(history, key)
        axes.plot(steps, values, ".", color="C0", alpha=0.25, markersize=3)
        smooth = trailing_mean(values, window=1 + len(values) // 40)
        axes.plot(steps, smooth, color="C0", label="training, sampled")
        axes.set_title(title)
        axes.set_ylim(0, 1.1 * values.max(initial=0.01))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
    accuracy = panels[0]
    steps, values = series(history, "eval/accuracy")
    if len(steps):
        accuracy.plot(steps, values, "o-", color="C1", markersize=4, label="held-out, greedy")
    accuracy.set_ylim(0, 1.02)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy.legend()
    figure.supxlabel("Step")
    figure.savefig(path, format="png", dpi=100)
