"""Finds the pairs of a data directory: declared ones first, and inferred ones last."""

import glob
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlseg.data.image_io.images import list_files
from rlseg.data.sources.coco import Coco
from rlseg.data.sources.cvat import Cvat
from rlseg.data.sources.label_source import (
    DirectoryListing,
    DiscoveryResult,
    LabelSource,
    PairingError,
    UnsupportedLabelsError,
)
from rlseg.data.sources.labelme import Labelme
from rlseg.data.sources.mask_files import MaskFiles
from rlseg.data.sources.pairing.layouts import Layout
from rlseg.data.sources.pairing.pair_lists import apply_pair_list, find_split_files, is_pair_list
from rlseg.data.sources.pairing.series import build_glob, group_series, propose_masks
from rlseg.data.sources.path_tokens import tokenize_name
from rlseg.data.sources.ultralytics_masks import UltralyticsMasks
from rlseg.data.sources.unsupported import ARRAY_SUFFIXES, describe_unsupported_files
from rlseg.data.sources.yolo import Yolo
from rlseg.utils.errors import UserError, check_argument, format_list

# In order of precedence.
DEFAULT_SOURCE_TYPES = (UltralyticsMasks, Coco, Labelme, Yolo, Cvat, MaskFiles)

# A source that labels this fraction of the image files is accepted without trying later ones.
_MIN_LABELLED_FRACTION = 0.25
# Otherwise the choice is ambiguous if a later source has over this many times as many pairs.
_MAX_PAIR_COUNT_RATIO = 2
_MAX_LIST_FILE_DEPTH = 3
_MAX_REPORTED_DIRECTORIES = 4


def list_data_directory(
    root: Path, images: str | None, masks: str | None, recursive: bool
) -> DirectoryListing:
    """Lists the data directory, and the files that --images and --masks select.

    Args:
        root: the data directory.
        images: the glob pattern of --images, if given.
        masks: the glob pattern of --masks, if given.
        recursive: whether the unselected files of subdirectories are listed too. Without patterns,
            they always are.

    Raises:
        UserError: if only one pattern is given, or a pattern matches no file.
    """
    check_argument(bool(images) == bool(masks), "Pass --images and --masks together.")
    if not (images and masks):
        return DirectoryListing(root, list_files(root))
    image_matches = expand_glob(root, images)
    mask_paths = set(expand_glob(root, masks))
    check_argument(image_matches, f"--images {images} matches no file in {root}.")
    check_argument(mask_paths, f"--masks {masks} matches no file in {root}.")
    image_paths = [path for path in image_matches if path not in mask_paths]
    if not image_paths:
        # The mask pattern is the broader one, as with *_img.png and *.png.
        image_paths = image_matches
        mask_paths.difference_update(image_matches)
    files = list_files(root) if recursive else sorted(filter(Path.is_file, root.iterdir()))
    return DirectoryListing(root, files, image_paths, sorted(mask_paths))


def find_common_directory(patterns: Sequence[str]) -> Path:
    """Returns the deepest directory that contains whatever `patterns` can match."""
    prefixes = []
    for pattern in patterns:
        literals = itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)
        prefixes.append(Path(*literals).expanduser().resolve())
    return Path(os.path.commonpath(prefixes))


def expand_glob(root: Path, pattern: str) -> list[Path]:
    """Returns the files that `pattern` matches in `root`, or else in the working directory."""
    pattern = str(Path(pattern.strip('"').replace("\\", "/")).expanduser())
    paths = [root / name for name in sorted(glob.glob(pattern, root_dir=root, recursive=True))]
    paths = paths or [Path(name).resolve() for name in sorted(glob.glob(pattern, recursive=True))]
    files = (file for path in paths for file in (list_files(path) if path.is_dir() else [path]))
    return list(dict.fromkeys(files))


def find_pairs(
    listing: DirectoryListing,
    sources: Sequence[LabelSource] | None,
    layouts: Sequence[Layout] | None,
) -> DiscoveryResult | None:
    """Reads the directory's pair lists, and finds the splits that they do not declare.

    Args:
        listing: the data directory.
        sources: the label sources to try, in order; `DEFAULT_SOURCE_TYPES` if `None`.
        layouts: fixed layouts to try instead of `sources`, unless --masks is given.

    Returns:
        The pairs by split, or `None` if there is no split.
    """
    data_root = _find_data_root(listing)
    pair_lists = {}
    if listing.masks is None:
        split_files = find_split_files(path for path in listing.files if path.parent == data_root)
        pair_lists = {split: path for split, path in split_files.items() if is_pair_list(path)}
    if {"train", "val"} <= pair_lists.keys():
        result = None
    elif layouts and listing.masks is None:
        roots = listing.root, data_root, *sorted(filter(Path.is_dir, listing.root.iterdir()))
        results = (layout.find(root) for root in roots for layout in layouts)
        result = next(filter(None, results), None)
    else:
        # Run format 2 preferred mask files to annotations.
        types = DEFAULT_SOURCE_TYPES if listing.verify else (MaskFiles, *DEFAULT_SOURCE_TYPES[:-1])
        sources = sources or [source_type() for source_type in types]
        result = _try_sources(listing, sources, ignore_errors="train" in pair_lists)
    result = result or DiscoveryResult("")
    for split, path in pair_lists.items():
        apply_pair_list(result, split, path, [data_root])
    return result if result.splits else None


def describe_unused_files(listing: DirectoryListing, result: DiscoveryResult) -> list[str]:
    """Returns notes that count the image files in no split, so that none is skipped silently."""
    used_paths = {path for pair in result.pairs for path in (pair.image, *pair.label_files)}
    unused_paths = [path for path in listing.image_files if path not in used_paths]
    counts = Counter(listing.format_path(path.parent) or "." for path in unused_paths)
    notes = []
    if counts:
        largest = counts.most_common(_MAX_REPORTED_DIRECTORIES)
        locations = ", ".join(f"{count:,} in {directory}" for directory, count in largest)
        if len(counts) > len(largest):
            locations += " and elsewhere"
        notes.append(f"{len(unused_paths):,} unpaired image files are skipped: {locations}.")
    unsupported = describe_unsupported_files(listing, ARRAY_SUFFIXES)
    return notes + [f"Not read: {line}" for line in unsupported]


def build_no_pairs_error(listing: DirectoryListing) -> UserError:
    """Returns the error for a directory that no source reads, which lists its files."""
    lines = [f"cannot be read: {line}" for line in describe_unsupported_files(listing)]
    if not listing.image_files:
        return UserError(
            f"{listing.root} contains no images. Check --data_dir.{format_list(lines)}"
        )
    series = group_series(listing)
    masks = set(listing.masks or next(filter(None, propose_masks(series)), ()))
    groups: list[Sequence[Path]] = list(series.values())
    if listing.masks:
        groups.append(listing.masks)
    groups.sort(key=len, reverse=True)
    for paths in groups:
        role = "masks" if paths[0] in masks else "images"
        pattern = build_glob(listing, paths)
        lines.append(f"{len(paths):,} probable {role}: {pattern}, such as {paths[0].name}")
    mask_groups = [paths for paths in groups if paths[0] in masks]
    image_groups = [paths for paths in groups if paths[0] not in masks]
    if image_groups:
        image_groups.append(_select_first_channel(image_groups[0]))
    return PairingError(
        f"{listing.root} has no masks whose names each match one image, and no COCO, YOLO, Labelme "
        "or CVAT outlines. Select the files with --images and --masks, or write an image and its "
        f"mask on each line of train.txt. It contains:{format_list(lines)}",
        [(images, mask_group) for mask_group in mask_groups for images in image_groups],
    )


def _select_first_channel(images: Sequence[Path]) -> list[Path]:
    """Returns the x_0000 files, where each mask has an image per channel: x_0000, x_0001."""
    last_word = tokenize_name(images[0].stem)[-1:]
    return [path for path in images if tokenize_name(path.stem)[-1:] == last_word]


def _try_sources(
    listing: DirectoryListing, sources: Sequence[LabelSource], ignore_errors: bool
) -> DiscoveryResult | None:
    """Returns the result of the first source that finds usable labels.

    Unusable labels of one type, such as boxes, do not hide usable labels of a later type. If no
    source succeeds, the first error is raised, unless `ignore_errors` is set.
    """
    if not sources:
        return None
    try:
        result = sources[0].find(listing)
    except UserError as error:
        fallback = None
        if not isinstance(error, UnsupportedLabelsError):
            fallback = _try_sources(listing, sources[1:], ignore_errors=True)
        if fallback:
            fallback.notes.append(f"Skipped: {error}")
        elif not ignore_errors:
            raise
        return fallback
    if result and (
        not listing.verify or result.pair_count >= _MIN_LABELLED_FRACTION * len(listing.image_files)
    ):
        return result
    fallback = _try_sources(listing, sources[1:], ignore_errors or bool(result))
    if not (result and result.pair_count):
        return fallback or result
    if fallback and fallback.pair_count > _MAX_PAIR_COUNT_RATIO * result.pair_count:
        raise UserError(
            f"{result.description} labels only {result.pair_count:,} images, and "
            f"{fallback.description} labels {fallback.pair_count:,}. Select the label files with "
            "--images and --masks."
        )
    return result


def _find_data_root(listing: DirectoryListing) -> Path:
    """Returns the pair lists' directory, since extracting an archive often adds parents above it."""
    directories = {
        path.parent
        for path in listing.files
        if find_split_files([path])
        and len(listing.get_parts(path)) <= _MAX_LIST_FILE_DEPTH
        and is_pair_list(path)
    }
    if len(directories) == 1:
        (directory,) = directories
        if all(path.is_relative_to(directory) for path in listing.image_files):
            return directory
    return listing.root
