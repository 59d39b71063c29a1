"""Builds the per-split report of `check_data`, and the data warnings of `train`."""

import statistics
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from rlseg.data.dataset import Dataset
from rlseg.data.label_values import IGNORED
from rlseg.data.pairs import escape_non_utf8
from rlseg.data.statistics.duplicates import find_copies, strip_copy_suffix


def audit_dataset(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Returns a report for each split. Its "problems" stop a run, and its "warnings" do not."""
    warnings = list_split_warnings(dataset)
    return {
        split: _summarize_split(dataset, split) | {"warnings": warnings[split]}
        for split in warnings
    }


def list_split_warnings(dataset: Dataset) -> dict[str, list[str]]:
    """Returns warnings by split: missing classes, and images that are also in another split."""
    warnings = {}
    for split in dataset.splits:
        missing = ", ".join(_list_missing_classes(dataset, split))
        warnings[split] = [f"{split} has no pixels of: {missing}."] if missing else []
    for first, second in combinations(dataset.splits, 2):
        warnings[second] += map(escape_non_utf8, _describe_duplicates(dataset, first, second))
    return warnings


def get_scribble_hint(dataset: Dataset) -> str | None:
    """Returns advice on partly labelled images if the training masks resemble scribbles."""
    areas = dict.fromkeys(range(IGNORED, len(dataset.classes)), 0)
    interior_areas = areas.copy()
    for pair in dataset.list_valid_pairs("train"):
        for count in dataset.stats[pair].mask.counts:
            label = dataset.classes.get_label(count) or 0
            areas[label] += count.pixel_count
            interior_areas[label] += count.interior_count
    total_area = sum(areas.values())
    are_thin = [
        interior_areas[label] < 0.85 * area for label, area in areas.items() if label > 0 and area
    ]
    if areas[IGNORED] > total_area / 2:
        return "Most pixels have no label, as with scribbles. Losses and scores exclude them."
    if areas[0] > 0.8 * total_area and len(are_thin) > 1 and all(are_thin):
        background = dataset.classes.names[0]
        return (
            f"The labels look like scribbles. If {background} marks only unlabelled pixels, set "
            f"DataSource.ignore = [{background!r}]; docs/data.md describes partly labelled images."
        )
    return None


def build_size_table(report: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Returns a header row, then each split's image count and sizes, from `audit_dataset`."""
    rows: list[tuple[str, ...]] = [("split", "images", "width (min, median, max)", "height")]
    for split, summary in report.items():
        sizes = (", ".join(map(str, summary[key])) for key in ("widths", "heights"))
        rows.append((split, f"{summary['images']:,}", *sizes))
    return rows


def build_class_fraction_table(report: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Returns a header row, then each class's percentage of the pixels in each split."""
    columns = [["% of pixels", *next(iter(report.values()))["class_names"], "(ignored)"]]
    for split, summary in report.items():
        pixel_counts = [*summary["class_pixels"], summary["ignored_pixels"]]
        columns.append(
            [split, *(f"{100 * count / max(sum(pixel_counts), 1):.2f}" for count in pixel_counts)]
        )
    return list(zip(*columns, strict=True))


def _summarize_split(dataset: Dataset, split: str) -> dict[str, Any]:
    pixel_counts = dataset.count_class_pixels(split).sum(0).tolist()
    shapes = dataset.list_image_shapes(split)
    reducers = (min, statistics.median_low, max) if shapes else ()
    return {
        "images": len(dataset.splits[split]),
        "widths": [reduce([width for _, width in shapes]) for reduce in reducers],
        "heights": [reduce([height for height, _ in shapes]) for reduce in reducers],
        "class_names": dataset.classes.names,
        "class_pixels": pixel_counts[:-1],
        "ignored_pixels": pixel_counts[-1],
        "missing_classes": _list_missing_classes(dataset, split),
        "problems": dataset.problems[split],
    }


def _list_missing_classes(dataset: Dataset, split: str) -> list[str]:
    pixel_counts = dataset.count_class_pixels(split).sum(0)
    return [name for index, name in enumerate(dataset.classes.names) if not pixel_counts[index]]


def _describe_duplicates(dataset: Dataset, reference_split: str, split: str) -> list[str]:
    """Returns a warning for each image of `split` that duplicates one of `reference_split`."""
    stats = dataset.stats
    references = [pair for pair in dataset.splits[reference_split] if pair in stats]
    pairs = [pair for pair in dataset.splits[split] if pair in stats]
    copies = find_copies(
        [stats[pair].image.thumbnail for pair in pairs],
        [stats[pair].image.thumbnail for pair in references],
    )
    by_digest = {stats[pair].image.digest: pair for pair in references}
    by_base_stem = {strip_copy_suffix(pair.image.stem): pair for pair in references}
    warnings = []
    for index, pair in enumerate(pairs):
        base_stem = strip_copy_suffix(pair.image.stem)
        if match := by_digest.get(stats[pair].image.digest):
            relation = "is the same image as"
        elif index in copies:
            match = references[copies[index]]
            relation = "is a near-duplicate of"
        elif (match := by_base_stem.get(base_stem)) and match.image.stem != pair.image.stem:
            relation = "is derived from the same image as"
        else:
            continue
        warnings.append(f"{pair.image} {relation} {match.image} in {reference_split}.")
    return list(dict.fromkeys(warnings))
