"""Formats scores as table rows, for the console and the HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

Rows = list[tuple[str, ...]]
_SUMMARY_TITLES = {
    "miou": "mIoU",
    "miou_all_classes": "mIoU, absent classes as 0",
    "boundary_iou": "boundary IoU",
    "mean_class_accuracy": "mean class accuracy",
    "pixel_accuracy": "pixel accuracy",
}
_CLASS_SCORE_TITLES = {
    "class_iou": "IoU %",
    "class_dice": "Dice %",
    "class_precision": "precision %",
    "class_recall": "recall %",
}


def format_percent(value: float | None) -> str:
    return "absent" if value is None else f"{100 * value:.2f}"


def build_summary_rows(scores: Mapping[str, Any]) -> Rows:
    return [
        ("score", "%"),
        *((title, format_percent(scores[key])) for key, title in _SUMMARY_TITLES.items()),
    ]


def build_step_rows(scores: Mapping[str, Any]) -> Rows:
    columns = enumerate(zip(scores["miou_by_step"], scores["milliseconds_by_step"], strict=True))
    rows = [
        (str(step), format_percent(miou), f"{milliseconds:.0f}")
        for step, (miou, milliseconds) in columns
    ]
    return [("rollout step", "mIoU %", "ms per image"), *rows]


def build_class_iou_rows(scores: Mapping[str, Any]) -> Rows:
    return [
        ("class", "IoU %"),
        *((name, format_percent(iou)) for name, iou in scores["class_iou"].items()),
    ]


def build_class_score_rows(scores: Mapping[str, Any]) -> Rows:
    """Returns a header and each class's scores. A dash marks a zero denominator."""
    rows: Rows = [("class", *_CLASS_SCORE_TITLES.values())]
    for name in scores["class_iou"]:
        iou, *other_scores = (scores[key][name] for key in _CLASS_SCORE_TITLES)
        rows.append(
            (
                name,
                format_percent(iou),
                *("-" if value is None else format_percent(value) for value in other_scores),
            )
        )
    return rows


def build_comparison_rows(reports: Sequence[Mapping[str, Any]]) -> Rows:
    """Returns one column for each run: its summary scores, then the IoU of every class."""
    rows: Rows = [
        ("run", *(report["run"] for report in reports)),
        ("step", *(str(report["step"]) for report in reports)),
        ("ms per image", *(f"{report['milliseconds_by_step'][-1]:.0f}" for report in reports)),
    ]
    for key, title in _SUMMARY_TITLES.items():
        rows.append((f"{title} %", *(format_percent(report[key]) for report in reports)))
    for name in dict.fromkeys(name for report in reports for name in report["class_iou"]):
        ious = (report["class_iou"].get(name) for report in reports)
        rows.append((f"IoU of {name} %", *map(format_percent, ious)))
    return rows


def format_table(rows: Rows) -> str:
    """Returns `rows` as text, with the first column left-aligned and the others right-aligned."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]) for row in rows
    )
