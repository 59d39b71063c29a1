"""Renders the self-contained HTML reports from their templates."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from rlseg.data.pairs import escape_non_utf8
from rlseg.evaluation.scoring import LABEL_ERROR_MIN_CONFIDENCE, Evaluation
from rlseg.reports import charts, panels, tables
from rlseg.runs.metrics_log import read_lines
from rlseg.runs.trained_run import RunModel

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rlseg.reports", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = tables.format_percent
_TEMPLATES.filters["base64"] = lambda data: base64.b64encode(data).decode()


def render_run_page(run: RunModel, report: Mapping[str, Any], evaluation: Evaluation) -> str:
    """Returns the HTML report for one checkpoint."""
    counts = np.array(report["confusion_matrix"])
    classes = run.classes
    class_fractions = counts.sum(1) / max(counts.sum(), 1)
    rollout_examples = evaluation.worst_examples[-1:] if run.inference_config.steps else []
    return _TEMPLATES.get_template("run.jinja").render(
        title=f"{_get_run_name(run)}, step {report['step']}",
        report=report,
        summary_rows=tables.build_summary_rows(report)[1:],
        class_rows=tables.build_class_score_rows(report),
        class_fractions=class_fractions,
        largest_class=classes.names[class_fractions.argmax()],
        zero_recall_classes=[
            name for name, recall in report["class_recall"].items() if recall == 0
        ],
        confusion_chart=charts.plot_confusion_matrix(counts, classes.names),
        worst_examples=[
            (example.row, panels.draw_comparison(example, classes))
            for example in evaluation.worst_examples
        ],
        label_error_examples=[
            (example.row, panels.draw_comparison(example, classes))
            for example in evaluation.label_error_examples
        ],
        min_confidence=LABEL_ERROR_MIN_CONFIDENCE,
        training_charts=_plot_training_charts(read_lines(run.run_directory.metrics_path)),
        step_rows=tables.build_step_rows(report),
        rollouts=[
            (example.row, panels.draw_rollout(example, classes)) for example in rollout_examples
        ],
    )


def render_comparison_page(runs: Sequence[RunModel], reports: Sequence[Mapping[str, Any]]) -> str:
    """Returns the HTML report that compares several runs."""
    curves = [
        (_get_run_name(run), _extract_curve(run.run_directory.read_validations(), "miou", 100))
        for run in runs
    ]
    miou_by_image: dict[tuple[str, str], list[float]] = {}
    for report in reports:
        for row in report["image_scores"]:
            miou_by_image.setdefault((row["name"], row["path"]), []).append(row["miou"])
    return _TEMPLATES.get_template("comparison.jinja").render(
        title=" and ".join(map(_get_run_name, runs)),
        reports=reports,
        rows=tables.build_comparison_rows(reports),
        training_charts=[charts.plot_curves("mIoU % on each run's validation split", curves)],
        miou_by_image=miou_by_image,
    )


def _get_run_name(run: RunModel) -> str:
    return escape_non_utf8(run.run_directory.path.resolve().name)


def _extract_curve(
    records: list[dict[str, Any]], key: str, factor: float = 1
) -> list[tuple[float, float]]:
    return [
        (record["step"], factor * record[key]) for record in records if record.get(key) is not None
    ]


def _plot_training_charts(records: list[dict[str, Any]]) -> list[bytes | None]:
    validations = [record for record in records if record["split"] == "val"]
    scores = [
        ("after the rollout", _extract_curve(records, "miou", 100)),
        ("base", [(record["step"], 100 * record["miou_by_step"][0]) for record in validations]),
        ("pretrained", _extract_curve(records, "pretrained_miou", 100)),
    ]
    losses = [
        ("total", _extract_curve(records, "loss")),
        ("classification", _extract_curve(records, "loss/classification")),
    ]
    adopted = [("policy", _extract_curve(records, "policy/adopted", 100))]
    return [
        charts.plot_curves("Validation mIoU %", scores),
        charts.plot_curves("Loss", losses),
        charts.plot_curves("Cells adopted %", adopted),
    ]
