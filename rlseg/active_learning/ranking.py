"""Greedy rankings of candidate images by their embeddings or expected gains."""

import heapq
import math
from collections.abc import Iterator

import numpy as np

MAX_COVERAGE_TARGETS = 1024  # coverage is estimated on a sample, so time is linear in images
_AREA_SMOOTHING = 0.007  # of one image; added to each class's area, so that its log is finite


def normalise_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Returns `embeddings` [images, channels], centred and scaled to unit length."""
    centred = embeddings - embeddings.mean(0)
    centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-9)
    return centred


def rank_by_coverage(candidates: np.ndarray, labelled: np.ndarray) -> Iterator[int]:
    """Yields candidate indices in the order of greedy facility location.

    An image's coverage is its similarity to the nearest selected or labelled image. Each selection
    maximises total coverage, so the first is a typical image and a duplicate gains nothing.

    Args:
        candidates: Unit vectors, [images, channels].
        labelled: Unit vectors, [labelled images, channels].
    """
    targets = candidates[
        np.random.default_rng(0).permutation(len(candidates))[:MAX_COVERAGE_TARGETS]
    ]
    similarity = candidates @ targets.T
    coverage = (labelled @ targets.T).max(0, initial=-1)
    # Lazy greedy: gains only decrease, so a stale gain is an upper bound and few are recomputed.
    queue = [(-math.inf, index) for index in range(len(candidates))]
    while queue:
        _, index = heapq.heappop(queue)
        entry = -float(np.maximum(similarity[index] - coverage, 0).sum()), index
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            coverage = np.maximum(coverage, similarity[index])
            yield index


def rank_by_gain(gains: np.ndarray, labelled_areas: np.ndarray) -> Iterator[int]:
    """Yields image indices by descending expected gain, which is higher for rarely labelled classes.

    Args:
        gains: [images, classes], the uncertain fraction of each image by predicted class.
        labelled_areas: [classes], each class's area fraction summed over the labelled images.
    """
    remaining = list(range(len(gains)))
    class_areas = labelled_areas + _AREA_SMOOTHING
    while remaining:
        best_index = remaining.pop(int(np.log(class_areas + gains[remaining]).sum(1).argmax()))
        class_areas = class_areas + gains[best_index]
        yield best_index
