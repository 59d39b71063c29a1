"""Draws docs/accuracy.png from the table in docs/results.md. Needs `pip install matplotlib`."""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    text = (DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    table = re.findall(r"^\| recipe \| minutes .*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    titles, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.split("\n")[:-2]
    )
    colours = {
        name: f"C{index}" for index, name in enumerate(dict.fromkeys(row[0] for row in rows))
    }
    figure, axes_grid = pyplot.subplots(2, 2, figsize=(9, 6), layout="constrained")
    for column, axes in enumerate(axes_grid.flat, 2):
        points = defaultdict(list)
        for row in (row for row in rows if row[column]):
            points[row[0]].append((float(row[1]), float(row[column])))
        for name, recipe_points in points.items():
            axes.plot(
                *zip(*sorted(recipe_points), strict=True), "o-", color=colours[name], label=name
            )
        axes.set(title=titles[column], xlabel="minutes on two cores", ylabel="mIoU", xscale="log")
        axes.set_xticks([1, 5, 10, 30], [1, 5, 10, 30])
        axes.set_xlim(0.8, 40)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.savefig(DOCS_DIRECTORY / "accuracy.png", dpi=100)
