"""Pairs mask files with images: by a tool's known layout, or else by inference from their names."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import gin

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult, PairingError
from rlseg.data.sources.labelmap import select_by_labelmap
from rlseg.data.sources.labelme import apply_label_names
from rlseg.data.sources.pairing.correspondence import Match, match_names
from rlseg.data.sources.pairing.mask_layers import combine_masks
from rlseg.data.sources.pairing.name_lists import apply_name_lists, find_name_lists
from rlseg.data.sources.pairing.series import Series, build_glob, group_series, propose_masks
from rlseg.data.sources.pairing.verification import verify_pairs
from rlseg.data.sources.path_tokens import (
    PREVIEW_WORDS,
    assign_splits,
    find_first_split,
    parse_split,
)
from rlseg.utils.errors import check_argument

# Regular expressions for the paths of the images and of the masks.
_TOOL_LAYOUTS = (
    ("/JPEGImages/", "/SegmentationClass(PNG)?/"),  # Pascal VOC, labelme2voc and CVAT
    (r"/img\.png$", r"/label\.png$"),  # labelme_export_json
)
# With more images for each pair, an inferred pairing must be confirmed with --images and --masks.
_MAX_IMAGES_PER_PAIR = 3


@gin.configurable
@dataclass(frozen=True)
class MaskFiles:
    """Reads a mask for each image, class or object, from directories of any names.

    Attributes:
        layers: whether an image's several masks are 'classes' or 'objects' of one class. `None`
            infers it from their names.
    """

    layers: str | None = None

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        check_argument(
            self.layers in (None, "classes", "objects"),
            f"MaskFiles.layers must be 'classes', 'objects' or None, not {self.layers!r}.",
        )
        if listing.masks is not None:
            return self._pair_files(listing)
        if listing.verify:
            for image_pattern, mask_pattern in _TOOL_LAYOUTS:
                images = _filter_by_regex(listing, image_pattern)
                masks = _filter_by_regex(listing, mask_pattern)
                if result := self._pair_files(replace(listing, images=images, masks=masks)):
                    return result
        # Inference needs the masks among the candidates, so `images` filters its result.
        result = self._pair_files(replace(listing, images=None))
        if result and listing.images is not None:
            return result.filter_by_images(listing.images)
        return result

    def _pair_files(self, listing: DirectoryListing) -> DiscoveryResult | None:
        """Returns the pairs of the first candidate set of masks of which most match one image."""
        is_inferred = listing.masks is None
        series = group_series(listing)
        proposals = propose_masks(series) if is_inferred else [set(listing.label_files(*SUFFIXES))]
        for proposal in proposals:
            masks = sorted(proposal, key=str)
            images = [path for path in listing.image_files if path not in proposal]
            matches = _match_masks(listing, images, masks)
            unique_matches = _select_unique(matches)
            if is_inferred:
                # Files in other directories, such as a legend, only resemble masks.
                directories = _find_mask_directories(series, unique_matches)
                masks = [mask for mask in masks if mask.parent in directories]
            if len(unique_matches) <= len(masks) / 2:
                continue
            result = DiscoveryResult("")
            if is_inferred and listing.verify:
                selected = select_by_labelmap(listing, unique_matches)
                pairs = combine_masks(listing, selected, self.layers, result.notes)
                verify_pairs(listing, pairs, images, series)
            else:
                pairs = combine_masks(listing, unique_matches, self.layers, result.notes)
            _add_pairs(listing, result, pairs, set(unique_matches))
            unpaired = {mask: matches.get(mask) for mask in masks if mask not in unique_matches}
            _report_unpaired(listing, result, unpaired)
            return apply_label_names(result) if listing.verify else result
        return None


def _filter_by_regex(listing: DirectoryListing, pattern: str) -> list[Path]:
    paths = listing.image_files
    return [path for path in paths if re.search(pattern, f"/{listing.format_path(path)}")]


def _match_masks(
    listing: DirectoryListing, images: list[Path], masks: list[Path]
) -> dict[Path, Match]:
    """Matches `masks` to `images` without the previews, unless including them matches more."""
    image_sets = [images]
    non_previews = [path for path in images if PREVIEW_WORDS.isdisjoint(listing.get_words(path))]
    if listing.verify and len(non_previews) < len(images):
        image_sets.insert(0, non_previews)
    results = [match_names(listing, paths, masks) for paths in image_sets if paths and masks]
    return max(results, key=lambda matches: len(_select_unique(matches)), default={})


def _select_unique(matches: dict[Path, Match]) -> dict[Path, Match]:
    return {mask: match for mask, match in matches.items() if len(match.images) == 1}


def _find_mask_directories(series: Series, matches: dict[Path, Match]) -> set[Path]:
    """Returns the directories of the matched masks, and of the other files in their series."""
    directories = {mask.parent for mask in matches}
    for paths in series.values():
        if not matches.keys().isdisjoint(paths):
            directories.update(path.parent for path in paths)
    return directories


def _add_pairs(
    listing: DirectoryListing, result: DiscoveryResult, pairs: list[Pair], matched_masks: set[Path]
) -> None:
    """Sorts `pairs` and adds them to `result`, in the splits that their paths or name lists give."""
    pairs.sort(key=lambda pair: (*pair.image.parts[:-1], "", pair.image.stem))
    images = [pair.image for pair in pairs]
    masks = [mask for pair in pairs for mask in pair.label_files]
    result.description = f"{build_glob(listing, images)} with {build_glob(listing, masks)}"
    splits = _infer_splits(listing, pairs)
    if len({split or "train" for split in splits}) <= 1:
        name_lists = find_name_lists(listing)
        if name_lists and apply_name_lists(result, pairs, name_lists):
            return
    directories = {image.parent for image in images}
    image_count = sum(
        path.parent in directories and path not in matched_masks for path in listing.image_files
    )
    if listing.masks is None and image_count > _MAX_IMAGES_PER_PAIR * len(pairs):
        raise PairingError(
            f"Only {len(pairs):,} of {image_count:,} images in {listing.root} have a mask, such as "
            f"{images[0]} with {masks[0]}. Confirm the pairing with --images and --masks.",
            [(images, masks)],
        )
    for pair, split in zip(pairs, splits, strict=True):
        result.add_pair(split, pair)


def _infer_splits(listing: DirectoryListing, pairs: list[Pair]) -> list[str | None]:
    """Returns the splits in the images' directories, else the masks', else the images' stems."""
    by_image = assign_splits([listing.get_parts(pair.image)[:-1] for pair in pairs])
    by_mask = assign_splits([listing.get_parts(pair.mask)[:-1] for pair in pairs])
    by_stem = [parse_split(pair.image.stem) for pair in pairs]
    for splits in (by_image, by_mask):
        if len(set(splits)) > 1:
            return splits
    if all(by_stem) and len(set(by_stem)) > 1:
        return by_stem
    # A single split is for training, unless both images and masks name another.
    return by_image if by_image == by_mask else [None] * len(pairs)


def _report_unpaired(
    listing: DirectoryListing, result: DiscoveryResult, unpaired: dict[Path, Match | None]
) -> None:
    """Adds a problem to `result` for each mask that matches no image, or several."""
    split_by_directory = {
        mask.parent: split
        for split, pairs in result.splits.items()
        for pair in pairs
        for mask in pair.label_files
    }
    for mask, match in unpaired.items():
        if match:
            candidates = ", ".join(map(str, match.images[:3]))
            problem = f"{candidates} all match {mask}. Select one with --images."
        else:
            problem = f"{mask} has no image. Add the image, or remove the mask."
        split = split_by_directory.get(mask.parent)
        result.add_problem(split or find_first_split(listing.get_parts(mask)[:-1]), problem)
