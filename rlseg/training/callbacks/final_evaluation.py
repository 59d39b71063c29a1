"""Ends a run on the user's own data with a report, each class's score, and the next command."""

import logging
from dataclasses import dataclass
from typing import Any

import gin
from PIL import Image

from rlseg.evaluation.scoring import Evaluation
from rlseg.reports import reporting, tables
from rlseg.runs.checkpoints import TrainState
from rlseg.runs.trained_run import RunModel
from rlseg.training.callbacks.base import Callback
from rlseg.training.callbacks.validation import ValidationCallback
from rlseg.training.validator import RolloutImages
from rlseg.utils.shell import format_command

logger = logging.getLogger(__name__)

_LOGGED_KEYS = (
    *("miou", "miou_all_classes", "pixel_accuracy", "mean_class_accuracy"),
    *("miou_by_step", "class_iou", "images"),
)


@gin.configurable("Ending")
@dataclass(frozen=True)
class FinalEvaluationConfig:
    """What a run does when it reaches its limit.

    Attributes:
        report: Whether the last validation also writes the evaluation report.
    """

    report: bool = False


class FinalEvaluationCallback(Callback):
    """Makes the last validation a full evaluation. It must precede `validation` in the callbacks."""

    def __init__(self, validation: ValidationCallback) -> None:
        self.validation = validation
        self._result: tuple[RunModel, reporting.Report, Evaluation] | None = None

    def on_run_complete(self, state: TrainState) -> None:
        if state.step:
            self.validation.validate(state, lambda: self._evaluate(state.step))
        # The report plots the log, so it is written after the scores are logged.
        if self._result:
            _write_summary(*self._result)

    def _evaluate(self, step: int) -> tuple[dict[str, Any], Image.Image | None]:
        """Evaluates on the chief's devices, as the per-image results are not sent between workers."""
        validator = self.validation.validator
        if not validator.devices.is_chief:
            return validator.devices.broadcast_value(None), None
        run_directory = self.validation.checkpointing.run_directory
        run = RunModel(run_directory, validator.reader, validator.predictors[0], step)
        images = RolloutImages(validator.pairs, validator.reader.classes)
        report, evaluation = reporting.build_report(
            run, validator.pairs, "val", validator.evaluator, [images.add_image]
        )
        self._result = run, report, evaluation
        scores = validator.devices.broadcast_value({key: report[key] for key in _LOGGED_KEYS})
        return scores, images.draw_sheet()


def _write_summary(run: RunModel, report: reporting.Report, evaluation: Evaluation) -> None:
    logger.info(f"\n{tables.format_table(tables.build_class_iou_rows(report))}\n")
    if missed_classes := [name for name, iou in report["class_iou"].items() if iou == 0]:
        logger.info(
            f"Classes with an IoU of 0: {', '.join(missed_classes)}. Label more images that contain "
            "them, or train for longer."
        )
    if (best_step := run.run_directory.find_best_step()) != run.step:
        logger.info(f"Step {best_step} scored higher, so the other commands use its checkpoint.")
    reporting.write_run_report(run, report, evaluation)
    arguments = "--run_dir", run.run_directory.path, "--output_dir", "results", "MY_IMAGES"
    logger.info(f"To segment new images: {format_command('predict', *arguments)}")
