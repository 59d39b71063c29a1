"""Reads Ultralytics' semantic layout: PNG masks whose directory and classes data.yaml declares."""

import re
from dataclasses import dataclass
from pathlib import Path

import gin

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.labels.rasterization import BACKGROUND
from rlseg.data.labels.table_parsing import ClassEntry
from rlseg.data.pairs import Pair
from rlseg.data.sources import yolo
from rlseg.data.sources.label_source import (
    DirectoryListing,
    DiscoveryResult,
    UnsupportedLabelsError,
)
from rlseg.data.sources.path_tokens import find_first_split

_IGNORED_TARGETS = ("ignore_label", "null", "Null", "NULL", "~", "", "255")


@gin.configurable
@dataclass(frozen=True)
class UltralyticsMasks:
    """Reads `MASKS_DIR/x.png` for `images/x.jpg`. An image without a mask is skipped."""

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        if not listing.verify:
            return None
        yaml_path, settings = yolo.read_settings(listing)
        if yaml_path is None:
            return None
        is_declared = "masks_dir" in settings or "label_mapping" in settings
        if not is_declared and any("labels" in path.parts for path in listing.label_files(".txt")):
            return None  # `names` indexes the classes of polygons, without the background
        mask_directory = str(settings.get("masks_dir") or "masks")
        masks = {path.with_suffix(""): path for path in listing.label_files(*SUFFIXES)}
        splits = yolo.read_splits(listing, yaml_path, settings)
        result = DiscoveryResult(yaml_path.name)
        uses_declared_images = listing.images is None and "train" in splits.values()
        for image in splits if uses_declared_images else listing.image_files:
            mask = masks.get(yolo.replace_images_directory(image, mask_directory).with_suffix(""))
            if mask and mask.parent != image.parent:
                split = splits.get(image) or find_first_split(listing.get_parts(image)[:-1])
                result.add_pair(split, Pair(image, mask))
        if not result.splits:
            if is_declared and listing.masks is None:
                raise UnsupportedLabelsError(
                    f"{yaml_path} declares masks in `{mask_directory}`, but no image has one there. "
                    "Fix `masks_dir`, which replaces `images` in the path of each image."
                )
            return None
        names = yolo.read_class_names(listing, yaml_path, settings)
        if len(names) == 1:  # the foreground of binary masks
            (foreground_name,) = names.values()
            names = {0: BACKGROUND, 1: foreground_name}
        result.class_table = [ClassEntry(name, value) for value, name in names.items()]
        result.value_mapping = _parse_mapping(yaml_path, settings.get("label_mapping") or {}, names)
        return result


def _parse_mapping(
    yaml_path: Path, mapping: object, names: dict[int, str]
) -> dict[int, int | None]:
    """Returns `label_mapping` as mask values to indices of `names`, or to `None` if ignored."""
    if mapping in _IGNORED_TARGETS:
        return {}
    targets = dict.fromkeys(_IGNORED_TARGETS) | {str(index): index for index in names}
    if not isinstance(mapping, dict) or not all(
        re.fullmatch(r"-?\d{1,9}", value) and isinstance(target, str) and target in targets
        for value, target in mapping.items()
    ):
        raise UnsupportedLabelsError(
            f"In {yaml_path}, `label_mapping` must map mask values to indices of `names` or to "
            "`ignore_label`."
        )
    return {int(value): targets[target] for value, target in mapping.items()}
