"""Selects among an image's several masks by the colours that CVAT's labelmap.txt declares."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rlseg.data.labels.class_tables import read_class_table
from rlseg.data.labels.masks import get_codes, read_mask
from rlseg.data.sources.label_source import DirectoryListing
from rlseg.data.sources.pairing.correspondence import Match
from rlseg.utils.sampling import sample_at_odd_stride

_SAMPLE_COUNT = 6


def select_by_labelmap(
    listing: DirectoryListing, matches: Mapping[Path, Match]
) -> Mapping[Path, Match]:
    """Drops an image's masks with undeclared colours, if it has a mask with only declared ones."""
    labelmaps = [path for path in listing.files if path.name.lower() == "labelmap.txt"]
    masks_by_image = defaultdict(list)
    masks_by_directory = defaultdict(list)
    for mask, match in matches.items():
        masks_by_image[match.images[0]].append(mask)
        masks_by_directory[mask.parent].append(mask)
    if not labelmaps or len(masks_by_image) == len(matches):
        return matches
    colours = [entry.colour for entry in read_class_table(labelmaps[0]) if entry.colour is not None]

    @functools.cache
    def has_declared_colours(directory: Path) -> bool:
        masks = map(read_mask, sample_at_odd_stride(masks_by_directory[directory], _SAMPLE_COUNT))
        return all(np.isin(get_codes(mask, by_colour=True), colours).all() for mask in masks)

    selected = []
    for masks in masks_by_image.values():
        if len(masks) > 1:
            masks = [mask for mask in masks if has_declared_colours(mask.parent)] or masks
        selected += masks
    return {mask: matches[mask] for mask in selected}
