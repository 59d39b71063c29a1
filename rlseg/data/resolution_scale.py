"""Selects the resolution scale from the IoU that downscaling costs the training masks."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rlseg.data.resize_config import ResizeConfig

RESOLUTION_SCALES = (1.0, 2.25, 3.0, 4.0, 5.25)
TARGET_IOU = 0.9
_LOGIT_STRIDE = 3  # at a resolution scale of 1; higher scales predict a logit for every pixel
_MIN_DOWNSCALE_FACTOR = 1.4  # images that are downscaled less gain nothing from a higher scale
_MIN_CLASS_FRACTION = 1e-4  # of the pixels; the IoU estimate of a rarer class is noise
_PIXELS_PER_MASK = 400_000  # the approximate number that is sampled


class ScaleSelection(NamedTuple):
    resolution_scale: float
    baseline_iou: float  # the lowest class IoU at a resolution scale of 1
    iou: float  # the lowest class IoU at `resolution_scale`


def is_downscaled(resize_config: ResizeConfig, shapes: Iterable[tuple[int, int]]) -> bool:
    """Returns whether images of these (height, width) `shapes` lose significant resolution."""
    base_config = dataclasses.replace(resize_config, detail=1)
    area_ratios = [base_config.compute_scale(*shape) ** -2 for shape in shapes]
    return float(np.mean(area_ratios)) >= _MIN_DOWNSCALE_FACTOR**2


def select_resolution_scale(
    resize_config: ResizeConfig, masks: Iterable[np.ndarray], class_count: int
) -> ScaleSelection:
    """Returns the lowest scale at which every class keeps `TARGET_IOU`, or else the highest.

    The IoU compares each [height, width] mask with its downscaled and upscaled copy.
    """
    base_config = dataclasses.replace(resize_config, detail=1)
    counts = np.zeros((len(RESOLUTION_SCALES), 3, class_count))
    for labels in masks:
        stride = int(np.sqrt(labels.size / _PIXELS_PER_MASK)) + 1
        original = labels[::stride, ::stride]
        for row, resolution_scale in zip(counts, RESOLUTION_SCALES, strict=True):
            logit_scale = resolution_scale if resolution_scale > 1 else 1 / _LOGIT_STRIDE
            scale = min(base_config.compute_scale(*labels.shape) * logit_scale, 1)
            rows, columns = (_resample_indices(size, stride, scale) for size in labels.shape)
            resampled = labels.take(rows, 0).take(columns, 1)
            valid_mask = (original >= 0) & (resampled >= 0)
            unchanged = original[valid_mask & (original == resampled)]
            selections = unchanged, original[valid_mask], resampled[valid_mask]
            row += [np.bincount(selection, minlength=class_count) for selection in selections]
    intersection, original_area, resampled_area = counts.swapaxes(0, 1)
    ious = intersection / np.maximum(original_area + resampled_area - intersection, 1)
    is_frequent = original_area > _MIN_CLASS_FRACTION * original_area.sum(1, keepdims=True)
    min_ious = ious.min(1, initial=1, where=is_frequent)
    index = next((i for i, iou in enumerate(min_ious) if iou >= TARGET_IOU), -1)
    return ScaleSelection(RESOLUTION_SCALES[index], float(min_ious[0]), float(min_ious[index]))


def _resample_indices(size: int, stride: int, scale: float) -> np.ndarray:
    """Returns the source index of every `stride`-th pixel after downscaling and upscaling."""
    downscaled = np.floor((np.arange(0, size, stride) + 0.5) * scale)
    return ((downscaled + 0.5) / scale).astype(np.intp).clip(max=size - 1)
