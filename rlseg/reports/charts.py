"""Plots the report's charts with Matplotlib, as SVG bytes."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curve = tuple[str, Sequence[tuple[float, float]]]
MAX_MATRIX_CLASSES = 60  # in the confusion matrix, which is unreadable with more
_MAX_ANNOTATED_CLASSES = 20  # a larger matrix has no numbers in its cells
_STYLE: Any = {
    "text.parse_math": False,  # `$` in a class name is literal text
    "svg.fonttype": "none",  # the browser has fonts for every script
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@matplotlib.rc_context(_STYLE)
def plot_curves(title: str, curves: Sequence[Curve]) -> bytes | None:
    """Plots named (step, value) curves, or returns None if all are empty."""
    curves = [(name, points) for name, points in curves if points]
    if not curves:
        return None
    figure = Figure((3.8, 2.7), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "training step"})
    lines = [
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", ms=3)[0]
        for _, points in curves
    ]
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(lines, [_format_label(name) for name, _ in curves], frameon=False)
    return _encode_svg(figure)


@matplotlib.rc_context(_STYLE)
def plot_confusion_matrix(counts: np.ndarray, class_names: Sequence[str]) -> bytes:
    """Plots row-normalised `counts` [true class, predicted class] for the most frequent classes."""
    pixel_counts = counts.sum(0) + counts.sum(1)
    class_count = min(MAX_MATRIX_CLASSES, np.count_nonzero(pixel_counts) or 1)
    class_indices = np.sort(np.argsort(-pixel_counts)[:class_count])
    percentages = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    percentages = percentages[np.ix_(class_indices, class_indices)]
    size_inches = min(3 + 0.35 * len(class_indices), 11)
    figure = Figure((size_inches + 0.8, size_inches), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "predicted as", "ylabel": "label"})
    heatmap = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    figure.colorbar(heatmap, label="% of the label's pixels", shrink=0.5)
    labels = [_format_label(class_names[index]) for index in class_indices]
    axes.set_xticks(
        range(len(class_indices)), labels, rotation=60, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(len(class_indices)), labels)
    if len(class_indices) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(percentages >= 0.5):
            percentage = percentages[row, column]
            colour = "white" if percentage > 55 else "black"
            axes.text(column, row, f"{percentage:.0f}", ha="center", va="center", color=colour)
    return _encode_svg(figure)


def _format_label(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    return printable if len(printable) <= 24 else f"{printable[:23]}…"


def _encode_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    return buffer.getvalue()
