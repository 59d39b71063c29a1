"""Traces a mask as simplified polygons that rasterize back to nearly the same mask."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import approximate_polygon, find_contours

from rlseg.data.labels.classes import find_background_index
from rlseg.data.labels.rasterization import rasterize_drawing
from rlseg.data.pairs import Drawing, Region
from rlseg.evaluation.metrics import confusion_matrix
from rlseg.outputs.annotations.holes import PolygonWithHoles, join_rings

MIN_IOU = 0.96  # between a class's mask and its rasterized outlines
MIN_SMALL_CLASS_IOU = 0.8
SMALL_CLASS_FRACTION = 0.01  # of the image
_INITIAL_TOLERANCE_FRACTION = 1 / 200  # of the image diagonal
_MIN_TOLERANCE = 0.15  # pixels; below this, outlines are exact and keep one-pixel holes
_TOLERANCE_RATIO = 1.5  # between successive iterations
_MIN_COMPONENT_SIZE = 4  # in multiples of the tolerance; smaller objects and holes are dropped


class Outline(NamedTuple):
    """One object's polygon. `points` is [points, 2]: x and y from the image's top-left corner."""

    label: int
    points: np.ndarray


class FillRule(NamedTuple):
    """How an annotation tool, and therefore training, rasterizes an outline.

    Attributes:
        create_region: Builds a region from a class name and points [points, 2].
        includes_border: Whether every pixel on the outline belongs to the object.
    """

    create_region: Callable[[str, np.ndarray], Region]
    includes_border: bool


def trace_outlines(
    labels: np.ndarray,
    class_names: Sequence[str],
    fill_rule: FillRule,
    valid_mask: np.ndarray | None = None,
) -> list[Outline]:
    """Returns the outline of every non-background object, by descending area.

    Each class starts with a coarse tolerance, which decreases while its IoU, or that of a class
    that it overlaps, is below the minimum.

    Args:
        labels: Class indices, [height, width].
        class_names: The name of each class index.
        fill_rule: How the outlines will be rasterized.
        valid_mask: bool [height, width]. Pixels where it is False get no outline.
    """
    class_count = len(class_names)
    background_index = find_background_index(class_names)
    fill_value = class_count if background_index is None else background_index
    if valid_mask is not None:
        labels = np.where(valid_mask, labels, np.uint16(fill_value))
    pixel_counts = np.array([np.count_nonzero(labels == label) for label in range(class_count)])
    min_iou = np.where(
        pixel_counts < SMALL_CLASS_FRACTION * labels.size, MIN_SMALL_CLASS_IOU, MIN_IOU
    )
    objects = {
        label: list(_trace_objects(labels == label, fill_rule.includes_border))
        for label in np.flatnonzero(pixel_counts).tolist()
        if label != fill_value
    }
    # Tolerances are powers of one ratio, so a shape's final tolerance is independent of image size.
    initial_tolerance = max(_INITIAL_TOLERANCE_FRACTION * math.hypot(*labels.shape), 1)
    exponent = round(math.log(initial_tolerance, _TOLERANCE_RATIO))
    tolerances = dict.fromkeys(objects, _TOLERANCE_RATIO**exponent)
    polygons: dict[int, list[list[np.ndarray]]] = {}
    pending_labels = set(objects)
    while True:
        polygons |= {
            label: _simplify_objects(objects[label], tolerances[label]) for label in pending_labels
        }
        regions = [
            PolygonWithHoles(str(label), rings, fill_rule.create_region)
            for label, class_polygons in polygons.items()
            for rings in class_polygons
        ]
        rasterized = rasterize_drawing(
            Drawing(regions), (labels.shape[1], labels.shape[0]), int, fill_value
        )
        mismatches = rasterized != labels
        errors = confusion_matrix(labels[mismatches], rasterized[mismatches], class_count + 1)
        iou = (pixel_counts - errors.sum(1)[:-1]) / np.maximum(pixel_counts + errors.sum(0)[:-1], 1)
        pending_labels = set()
        for label in np.flatnonzero((iou < min_iou) & (pixel_counts > 0)).tolist():
            # Pixels that another class covers count against that class. False positives and
            # uncovered pixels count against `label`.
            error_counts = errors[label].copy()
            error_counts[label] = errors[:, label].sum() + errors[label, fill_value]
            candidates = [
                other
                for other in objects
                if (error_counts[other] or other == label) and tolerances[other] > _MIN_TOLERANCE
            ]
            pending_labels.update(sorted(candidates, key=error_counts.__getitem__)[-1:])
        if not pending_labels:
            outlines = [Outline(int(region.name), join_rings(region.rings)) for region in regions]
            return sorted(outlines, key=lambda outline: -polygon_area(outline.points))
        tolerances |= {label: tolerances[label] / _TOLERANCE_RATIO for label in pending_labels}


def polygon_area(points: np.ndarray) -> float:
    x, y = points.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2


class _Ring(NamedTuple):
    points: np.ndarray  # closed: the last point equals the first
    area: float


def _trace_objects(mask: np.ndarray, includes_border: bool) -> Iterator[list[_Ring]]:
    """Yields each object's rings: the exterior, then the holes from top to bottom."""
    component_map, _ = ndimage.label(mask, np.ones((3, 3)))
    for component_id, box in enumerate(ndimage.find_objects(component_map), 1):
        component_mask = np.pad(component_map[box] == component_id, 1)
        # A level near 1 puts the line through the centres of the object's outermost pixels.
        rings = find_contours(
            component_mask, 0.99 if includes_border else 0.5, fully_connected="high"
        )
        corner = box[1].start - 0.5, box[0].start - 0.5
        rings = [(2 * ring[:, ::-1]).round() / 2 + corner for ring in rings]
        rings.sort(key=lambda ring: ring[:, 1].min())
        areas = [float(component_mask.sum()), *map(polygon_area, rings[1:])]
        yield list(map(_Ring, rings, areas))


def _simplify_objects(objects: list[list[_Ring]], tolerance: float) -> list[list[np.ndarray]]:
    """Returns each object's simplified rings, without the objects and holes that are too small."""
    min_area = (_MIN_COMPONENT_SIZE * tolerance) ** 2
    return [
        [_simplify_ring(ring.points, tolerance) for ring in rings if ring.area >= min_area]
        for rings in objects
        if rings[0].area >= min_area
    ]


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Simplifies a closed ring with the Douglas-Peucker algorithm, to at least three points."""
    points = approximate_polygon(ring, tolerance)[:-1]
    return points if len(points) >= 3 else ring[np.arange(4) * (len(ring) - 1) // 4]
