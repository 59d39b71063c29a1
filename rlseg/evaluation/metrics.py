"""Segmentation metrics from pixel counts. Ignored pixels (negative labels) are excluded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Returns pixel counts [true class, predicted class]."""
    valid_mask = labels >= 0
    flat_indices = labels[valid_mask].astype(np.int32) * class_count + predicted[valid_mask]
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def class_iou(counts: np.ndarray) -> np.ndarray:
    """Returns each class's IoU, or NaN for a class in neither the labels nor the predictions."""
    true_positives = np.diag(counts)
    return _divide_or_nan(true_positives, counts.sum(0) + counts.sum(1) - true_positives)


def miou(counts: np.ndarray) -> float:
    return _average_defined(class_iou(counts))


def pixel_accuracy(counts: np.ndarray) -> float:
    return float(np.trace(counts) / max(counts.sum(), 1))


def count_boundary_pixels(
    labels: np.ndarray, predicted: np.ndarray, class_count: int, width: float = 0.02
) -> np.ndarray:
    """Counts the pixels for boundary IoU (Cheng et al., "Boundary IoU", 2021).

    Args:
        labels: True class indices, [height, width].
        predicted: Predicted class indices, [height, width].
        class_count: The number of classes.
        width: The width of the band inside each class's outline, as a fraction of the diagonal.

    Returns:
        [2, classes]: the intersection and the union of the true and the predicted bands.
    """
    radius = max(round(width * math.hypot(*labels.shape)), 1)
    valid_mask = labels >= 0
    # Both maps get the same ignored regions, so that a correct prediction has the same outlines.
    predicted = np.where(valid_mask, predicted.astype(np.int16), labels)
    true_band = _compute_boundary_mask(labels, radius) & valid_mask
    predicted_band = _compute_boundary_mask(predicted, radius) & valid_mask
    matches = true_band & predicted_band & (labels == predicted)
    intersection, true_area, predicted_area = (
        np.bincount(values, minlength=class_count)
        for values in (labels[matches], labels[true_band], predicted[predicted_band])
    )
    return np.stack([intersection, true_area + predicted_area - intersection])


def compute_scores(counts_by_step: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """Returns the last rollout step's scores, and the mIoU of every step.

    Args:
        counts_by_step: Pixel counts [rollout steps + 1, true class, predicted class].
        class_names: The keys of `class_iou` in the result.
    """
    counts = counts_by_step[-1]
    iou = class_iou(counts)
    return {
        "miou": miou(counts),
        "miou_all_classes": float(np.nan_to_num(iou).mean()),
        "pixel_accuracy": pixel_accuracy(counts),
        "mean_class_accuracy": _average_defined(_divide_or_nan(np.diag(counts), counts.sum(1))),
        "miou_by_step": list(map(miou, counts_by_step)),
        "class_iou": _map_names_to_values(iou, class_names),
    }


def compute_class_scores(counts: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
    """Returns each class's Dice, precision and recall, with None where the denominator is 0."""
    true_positives = np.diag(counts)
    labelled = counts.sum(1)
    predicted = counts.sum(0)
    return {
        "class_dice": _map_names_to_values(
            _divide_or_nan(2 * true_positives, labelled + predicted), class_names
        ),
        "class_precision": _map_names_to_values(
            _divide_or_nan(true_positives, predicted), class_names
        ),
        "class_recall": _map_names_to_values(_divide_or_nan(true_positives, labelled), class_names),
    }


def boundary_iou(counts: np.ndarray) -> float:
    """Returns the mean boundary IoU of `counts` from `count_boundary_pixels`."""
    return _average_defined(_divide_or_nan(*counts))


def _compute_boundary_mask(labels: np.ndarray, radius: int) -> np.ndarray:
    """Returns where the square of `radius` around a pixel has another label or leaves the image."""
    padded = np.pad(labels, radius, constant_values=np.iinfo(labels.dtype).max)
    size = 2 * radius + 1
    row_edges = padded[1:] != padded[:-1]
    column_edges = padded[:, 1:] != padded[:, :-1]
    return _dilate_mask(row_edges, size - 1, size) | _dilate_mask(column_edges, size, size - 1)


def _dilate_mask(mask: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Returns which windows of `rows` x `columns` contain a True. Each pass doubles the extent."""
    for length in (rows, columns):
        covered = 1
        while covered < length:
            shift = min(covered, length - covered)
            mask = mask[shift:] | mask[:-shift]
            covered += shift
        mask = mask.T
    return mask


def _map_names_to_values(values: np.ndarray, class_names: Sequence[str]) -> dict[str, float | None]:
    return {
        name: None if math.isnan(value) else value
        for name, value in zip(class_names, values.tolist(), strict=True)
    }


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator > 0, numerator / np.maximum(denominator, 1), np.nan)


def _average_defined(values: np.ndarray) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))
