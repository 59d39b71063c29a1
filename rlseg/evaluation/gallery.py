"""Retains downscaled copies of the few scored images that a report shows."""

import bisect
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rlseg.evaluation.evaluator import ScoredImage

EXAMPLE_SIZE = 800  # the longer dimension of an example, in pixels


class Example(NamedTuple):
    """A scored image, resized to `EXAMPLE_SIZE`."""

    rank: float
    row: dict[str, Any]
    image: np.ndarray
    labels: np.ndarray
    labels_by_step: np.ndarray
    uncertain: np.ndarray


class Gallery:
    """Retains the `capacity` examples with the highest `rank`, in descending order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.examples: list[Example] = []

    def add_candidate(self, rank: float, row: dict[str, Any], scored: ScoredImage) -> None:
        if len(self.examples) == self.capacity and rank <= self.examples[-1].rank:
            return
        height, width = scored.labels.shape
        scale = EXAMPLE_SIZE / max(height, width)
        rows, columns = (
            _compute_nearest_indices(length, max(round(length * scale), 1))
            for length in (height, width)
        )
        image = np.asarray(Image.fromarray(scored.image).resize((len(columns), len(rows))))
        maps = scored.labels, scored.prediction.labels_by_step, scored.prediction.uncertain
        resized_maps = (values.take(rows, -2).take(columns, -1) for values in maps)
        example = Example(rank, row, image, *resized_maps)
        bisect.insort(self.examples, example, key=lambda entry: -entry.rank)
        del self.examples[self.capacity :]


def _compute_nearest_indices(source_length: int, target_length: int) -> np.ndarray:
    return ((np.arange(target_length) + 0.5) * source_length / target_length).astype(int)
