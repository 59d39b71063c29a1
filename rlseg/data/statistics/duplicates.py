"""Finds near-duplicate images: re-encoded, flipped or rotated copies, and adjacent video frames.

Images are compared by small greyscale thumbnails. A k-d tree proposes a few neighbours for each,
which avoids quadratic time.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

THUMBNAIL_SIZE = 16
_MAX_FRAME_GAP = 0.05  # related frames have a correlation of at least 1 minus this
_GAP_FACTORS = (1, 0.3, 0.06, 0.01)  # tried in order while one group is too large
_MIN_COPY_CORRELATION = 0.995
_MAX_COPY_DISTANCE = 3.0
_NEIGHBOUR_COUNT = 6
_ORIENTATION_COUNT = 8  # flips and rotations of one image
_COPY_SUFFIX = re.compile(
    r"\.rf\.\w+$|([_ -](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|mirror(ed)?|copy)[_ -]?\d*)+$",
    re.I,
)


class _Matches(NamedTuple):
    query: np.ndarray
    candidate: np.ndarray
    distance: np.ndarray  # RMS difference in grey levels, at the best flip and rotation


def make_thumbnail(image: Image.Image) -> bytes:
    return image.convert("L").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX).tobytes()


def strip_copy_suffix(stem: str) -> str:
    """Removes the suffix that augmentation tools add to the name of a copy."""
    return _COPY_SUFFIX.sub("", stem)


def compute_correlation(first: bytes, second: bytes) -> float:
    return float(_normalize(_stack_thumbnails([first, second])).prod(0).sum())


def find_copies(thumbnails: Sequence[bytes], originals: Sequence[bytes]) -> dict[int, int]:
    """Maps the index of each re-encoded, flipped or rotated copy to its original's index."""
    matches = _find_matches(
        _stack_thumbnails(thumbnails), _stack_thumbnails(originals), _MIN_COPY_CORRELATION
    )
    order = [i for i in np.argsort(-matches.distance) if matches.distance[i] <= _MAX_COPY_DISTANCE]
    return dict(zip(matches.query[order].tolist(), matches.candidate[order].tolist(), strict=True))


def find_duplicates(
    thumbnails: Sequence[bytes], originals: Sequence[bytes]
) -> list[tuple[int, int]]:
    """Returns (index, original's index) for the copies that cannot be another, similar scene.

    A fixed camera gives different images near-identical thumbnails. So a copy must be far nearer to
    its original than the other originals are, and an original may have only a few copies.
    """
    images = _stack_thumbnails(originals)
    among_originals = _find_matches(images, images, 1 - _MAX_FRAME_GAP)
    are_different = among_originals.distance > 0
    spacing = np.full(len(originals), 3 * _MAX_COPY_DISTANCE)
    np.minimum.at(
        spacing, among_originals.query[are_different], among_originals.distance[are_different]
    )
    matches = _find_matches(_stack_thumbnails(thumbnails), images, _MIN_COPY_CORRELATION)
    is_near = matches.distance <= spacing[matches.candidate] / 3
    indices = matches.query[is_near]
    original_indices = matches.candidate[is_near]
    is_rare = np.bincount(original_indices)[original_indices] <= _ORIENTATION_COUNT
    return list(zip(indices[is_rare].tolist(), original_indices[is_rare].tolist(), strict=True))


def group_similar_images(thumbnails: Sequence[bytes], keys: Sequence[Sequence[str]]) -> np.ndarray:
    """Returns a group ID for each image, joining those that are similar or share one of `keys`.

    The images must be in an order that is unrelated to their content.
    """
    first_index_by_key: dict[str, int] = {}
    links = [
        (i, first_index_by_key.setdefault(key, i))
        for i, image_keys in enumerate(keys)
        for key in image_keys
    ]
    key_groups = _merge_groups(np.arange(len(keys)), *np.array(links, int).reshape(-1, 2).T)
    images = _stack_thumbnails(thumbnails)
    # In some sets, such as retinas, all images are similar, so near-duplicates need a smaller gap.
    unit_images = _normalize(images)
    baseline_correlation = np.quantile(
        np.einsum("nij,nij->n", unit_images, np.roll(unit_images, 1, 0)), 0.25
    )
    gap = float(np.clip((1 - baseline_correlation) / 10, 0.002, _MAX_FRAME_GAP))
    for min_correlation in (1 - gap * factor for factor in _GAP_FACTORS):
        groups = key_groups
        representatives = np.arange(len(keys))
        # A frame's nearest neighbours may all be in its group, so groups are compared again.
        while True:
            matches = _find_matches(
                images[representatives], images[representatives], min_correlation
            )
            groups = _merge_groups(
                groups, representatives[matches.query], representatives[matches.candidate]
            )
            previous_count = len(representatives)
            representatives = np.unique(groups, return_index=True)[1]
            if len(representatives) == previous_count:
                break
        if np.bincount(groups).max() <= max(len(keys) * 0.6, np.bincount(key_groups).max()):
            return groups
    return key_groups


def _merge_groups(
    groups: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray
) -> np.ndarray:
    """Returns new group IDs, after joining the groups of each pair of image indices."""
    graph = coo_array(
        (np.ones(len(first_indices)), (groups[first_indices], groups[second_indices])),
        (len(groups),) * 2,
    )
    return connected_components(graph, directed=False)[1][groups]


def _stack_thumbnails(thumbnails: Sequence[bytes]) -> np.ndarray:
    flat = np.frombuffer(b"".join(thumbnails), np.uint8)
    return flat.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.float32)


def _find_matches(queries: np.ndarray, candidates: np.ndarray, min_correlation: float) -> _Matches:
    unit_queries = _normalize(queries)
    unit_candidates = _normalize(candidates)
    tree = KDTree(_compute_invariants(unit_candidates))
    radius = np.sqrt(2 - 2 * min_correlation)
    neighbours = tree.query(
        _compute_invariants(unit_queries), _NEIGHBOUR_COUNT, eps=1, distance_upper_bound=2 * radius
    )[1]
    results = []
    for column in neighbours.T:
        query = np.flatnonzero(column < len(candidates))
        query_images = unit_queries[query]
        neighbour_images = unit_candidates[column[query]]
        scores = np.array(
            [
                np.einsum("nij,nij->n", query_images, oriented)
                for oriented in _list_orientations(neighbour_images)
            ]
        )
        is_match = scores.max(0) >= min_correlation
        query = query[is_match]
        best_orientation = scores.argmax(0)[is_match]
        distance = np.zeros(len(query))
        for orientation, oriented in enumerate(_list_orientations(candidates[column[query]])):
            selected = best_orientation == orientation
            distance[selected] = np.sqrt(
                np.square(queries[query[selected]] - oriented[selected]).mean((1, 2))
            )
        results.append((query, column[query], distance))
    return _Matches(*map(np.concatenate, zip(*results, strict=True)))


def _normalize(images: np.ndarray) -> np.ndarray:
    centred = images - images.mean((1, 2), keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=(1, 2), keepdims=True), 1e-6)


def _compute_invariants(unit_images: np.ndarray) -> np.ndarray:
    """Returns low-frequency DCT magnitudes, which are invariant to flips and 90-degree rotations."""
    magnitudes = np.abs(dctn(unit_images, axes=(1, 2), norm="ortho")[:, :4, :4])
    rows, columns = np.triu_indices(4)
    return np.hypot(magnitudes[:, rows, columns], magnitudes[:, columns, rows])[:, 1:]


def _list_orientations(images: np.ndarray) -> list[np.ndarray]:
    transpositions = images, images.swapaxes(1, 2)
    return [
        array[:, ::y_step, ::x_step]
        for array in transpositions
        for y_step in (1, -1)
        for x_step in (1, -1)
    ]
