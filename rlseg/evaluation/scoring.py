"""Scores one checkpoint on labelled images, and selects example images for the report."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlseg.data.pairs import Pair, escape_non_utf8
from rlseg.evaluation import metrics
from rlseg.evaluation.evaluator import Evaluator, Observer, ScoredImage
from rlseg.evaluation.gallery import Example, Gallery
from rlseg.evaluation.image_names import get_display_names
from rlseg.inference.predictor import Predictor
from rlseg.runs.trained_run import RunModel

WORST_IMAGE_COUNT = 6
CONFUSION_COUNT = 10
LABEL_ERROR_COUNT = 20
LABEL_ERROR_EXAMPLE_COUNT = 3
LABEL_ERROR_MIN_CONFIDENCE = 0.9  # of a prediction that contradicts the label
LABEL_ERROR_MIN_FRACTION = 0.005  # of the image; a smaller area is usually boundary noise


class Evaluation(NamedTuple):
    """The entries of the JSON report, and the examples that the HTML page shows."""

    totals: dict[str, Any]  # small enough to log for every checkpoint
    details: dict[str, Any]
    worst_examples: list[Example]
    label_error_examples: list[Example]


class _ImageDetails:
    """Accumulates the scores that the confusion matrix does not determine, and the example images."""

    def __init__(self, run: RunModel, pairs: Sequence[Pair]) -> None:
        self._run = run
        self._display_names = get_display_names(pairs)
        self.boundary_counts = np.zeros((2, len(run.classes)), np.int64)
        self.refined_pixels = 0.0
        self.total_pixels = 0
        self.image_rows: list[dict[str, Any]] = []
        self.label_error_rows: list[dict[str, Any]] = []
        self.worst_images = Gallery(WORST_IMAGE_COUNT)
        self.label_errors = Gallery(LABEL_ERROR_EXAMPLE_COUNT)

    def add_image(self, scored: ScoredImage) -> None:
        class_names = self._run.classes.names
        labels = scored.labels
        self.boundary_counts += metrics.count_boundary_pixels(
            labels,
            scored.prediction.labels,
            len(class_names),
            self._run.inference_config.boundary_width,
        )
        self.refined_pixels += scored.prediction.look_share * labels.size
        self.total_pixels += labels.size
        if not scored.counts[-1].any():
            return
        image_keys: dict[str, Any] = {
            "index": scored.pair_index,
            "name": self._display_names[scored.pair_index],
            "path": escape_non_utf8(str(scored.pair.image)),
        }
        row = image_keys | _compute_image_scores(scored.counts[-1], class_names)
        self.image_rows.append(row)
        self.worst_images.add_candidate(-row["miou"], row, scored)
        if label_error := _find_label_error(scored, class_names):
            self.label_error_rows.append(image_keys | label_error)
            self.label_errors.add_candidate(label_error["share"], image_keys | label_error, scored)


def score_checkpoint(
    run: RunModel,
    pairs: Sequence[Pair],
    evaluator: Evaluator | None = None,
    observers: Sequence[Observer] = (),
) -> Evaluation:
    """Predicts each image once, with `evaluator` or else the run's predictor."""
    class_names = run.classes.names
    image_details = _ImageDetails(run, pairs)
    evaluator = evaluator or Evaluator([run.predictor], run.reader)
    counts = evaluator.count_confusions(pairs, [image_details.add_image, *observers])
    totals = {
        "step": run.step,
        "images": len(pairs),
        **metrics.compute_scores(counts, class_names),
        **metrics.compute_class_scores(counts[-1], class_names),
        "boundary_iou": metrics.boundary_iou(image_details.boundary_counts),
        "look_share": image_details.refined_pixels / image_details.total_pixels,
        "confusions": _find_top_confusions(counts[-1], class_names),
        "worst_images": [example.row for example in image_details.worst_images.examples],
    }
    label_errors = sorted(image_details.label_error_rows, key=lambda row: -row["share"])
    details = {
        "confusion_matrix": counts[-1].tolist(),
        "likely_mistakes": label_errors[:LABEL_ERROR_COUNT],
        "image_scores": sorted(image_details.image_rows, key=lambda row: row["index"]),
    }
    return Evaluation(
        totals, details, image_details.worst_images.examples, image_details.label_errors.examples
    )


def measure_latency_by_step(run: RunModel, pair: Pair) -> list[float]:
    """Returns the milliseconds to predict `pair` with each rollout length, from 0.

    `run.predictor` must already have predicted the image, so that tracing is not timed.
    """
    image = np.asarray(run.reader.read_pair(pair)[0])
    latencies = []
    for steps in range(run.inference_config.steps + 1):
        predictor = run.predictor
        if steps < run.inference_config.steps:
            predictor = Predictor(run.model, dataclasses.replace(run.inference_config, steps=steps))
            predictor(image)  # the first call traces
        start_time = time.perf_counter()
        _ = predictor(image).labels
        latencies.append(1000 * (time.perf_counter() - start_time))
    return latencies


def _compute_image_scores(counts: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    # Several classes often have an IoU of 0, so ties go to the largest class.
    worst_index = np.lexsort([-counts.sum(0) - counts.sum(1), metrics.class_iou(counts)])[0]
    return {
        "miou": metrics.miou(counts),
        "pixel_accuracy": metrics.pixel_accuracy(counts),
        "worst_class": class_names[worst_index],
    }


def _find_label_error(scored: ScoredImage, class_names: Sequence[str]) -> dict[str, Any] | None:
    """Returns the largest confident confusion of two classes, or None if its area is too small."""
    labels = scored.labels
    prediction = scored.prediction
    mismatches = (labels != prediction.labels) & (
        prediction.confidence >= LABEL_ERROR_MIN_CONFIDENCE
    )
    counts = metrics.confusion_matrix(
        labels[mismatches], prediction.labels[mismatches], len(class_names)
    )
    fraction = float(counts.max() / labels.size)
    if fraction < LABEL_ERROR_MIN_FRACTION:
        return None
    label, predicted = divmod(int(counts.argmax()), len(class_names))
    return {"label": class_names[label], "predicted": class_names[predicted], "share": fraction}


def _find_top_confusions(counts: np.ndarray, class_names: Sequence[str]) -> list[dict[str, Any]]:
    errors = counts - np.diag(np.diag(counts))
    flat_indices = np.argsort(-errors, axis=None)[:CONFUSION_COUNT]
    class_pairs = zip(*np.unravel_index(flat_indices, errors.shape), strict=True)
    return [
        {
            "label": class_names[label],
            "predicted": class_names[predicted],
            "pixels": int(errors[label, predicted]),
            "share_of_label": float(errors[label, predicted] / counts[label].sum()),
        }
        for label, predicted in class_pairs
        if errors[label, predicted]
    ]
