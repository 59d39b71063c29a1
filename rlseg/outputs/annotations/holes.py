"""Polygons with holes, for formats that store a single ring per object."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay

from rlseg.data.pairs import Patch, Region, Size

# Pillow's fill is quadratic in a polygon's edges, so more holes than this are filled one by one.
MAX_JOINED_HOLES = 32


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Joins an exterior and its holes into one ring, with bridges that are traversed both ways.

    Args:
        rings: Open rings of shape [points, 2], the exterior first.

    Returns:
        [points, 2]. It has every edge of `rings`, and two more for each hole.
    """
    if len(rings) == 1:
        return rings[0]
    points = np.concatenate(rings)
    ring_indices = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
    starts = np.searchsorted(ring_indices, np.arange(len(rings) + 1)).tolist()
    bridges = _find_bridges(points, ring_indices)
    order = []
    visited_rings = {0}
    stack = [(index, True) for index in reversed(range(starts[1]))]
    while stack:
        index, follows_bridges = stack.pop()
        order.append(index)
        for entry in bridges.get(index, ()) if follows_bridges else ():
            ring_index = int(ring_indices[entry])
            if ring_index not in visited_rings:
                visited_rings.add(ring_index)
                cycle = [*range(entry, starts[ring_index + 1]), *range(starts[ring_index], entry)]
                stack += [(index, False), (entry, False), *((i, True) for i in reversed(cycle))]
    return points[order]


def _find_bridges(points: np.ndarray, ring_indices: np.ndarray) -> dict[int, list[int]]:
    """Returns the shortest bridges that connect all rings, as adjacency lists of point indices."""
    # The Delaunay edges contain the minimum spanning tree. QJ accepts duplicate and collinear points.
    triangulation = Delaunay(points - points.mean(0), qhull_options="QJ")
    offsets, ends = triangulation.vertex_neighbor_vertices
    starts = np.repeat(np.arange(len(points)), np.diff(offsets))
    starts = np.concatenate([starts, np.flatnonzero(np.diff(ring_indices) == 0)])
    ends = np.concatenate([ends, starts[len(ends) :] + 1])
    starts, ends = np.divmod(np.unique(starts * len(points) + ends), len(points))
    # An edge within a ring costs less than any bridge, so the tree has one bridge for each hole.
    lengths = np.hypot(*(points[starts] - points[ends]).T)
    costs = np.where(ring_indices[starts] == ring_indices[ends], 1, 2 + lengths)
    indices = starts.astype(np.int32), ends.astype(np.int32)
    tree = minimum_spanning_tree(coo_array((costs, indices), (len(points),) * 2)).tocoo()
    bridges = defaultdict(list)
    for start, end in np.column_stack([tree.row, tree.col])[tree.data > 1].tolist():
        bridges[start].append(end)
        bridges[end].append(start)
    return bridges


@dataclass(frozen=True)
class PolygonWithHoles:
    """A region that covers the pixels of `join_rings(rings)`, in time linear in the hole count."""

    name: str
    rings: Sequence[np.ndarray]
    create_region: Callable[[str, np.ndarray], Region]

    def cover(self, size: Size) -> Patch:
        exterior, *holes = self.rings
        if len(holes) <= MAX_JOINED_HOLES:
            return self.create_region(self.name, join_rings(self.rings)).cover(size)
        top, left, mask = self.create_region(self.name, exterior).cover(size)
        mask = mask.copy()
        for hole in holes:
            # Filling a box around the hole applies the tool's own rule to the hole's boundary.
            x0, y0 = np.maximum(hole.min(0).astype(int), (left, top)).tolist()
            x1, y1 = np.minimum(hole.max(0).astype(int) + 1, size).tolist()
            target = mask[y0 - top : max(y1 - top, 0), x0 - left : max(x1 - left, 0)]
            box = [(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]
            hole = np.roll(hole, -hole[:, 1].argmin(), 0)
            patch = self.create_region(self.name, np.concatenate([box, hole, hole[:1]])).cover(size)
            window = patch.inside[y0 - patch.top :, x0 - patch.left :]
            target &= window[: target.shape[0], : target.shape[1]]
        return Patch(top, left, mask)
