"""Tokenizes paths, whose words name a file's split and its role."""

import functools
import re
from collections.abc import Sequence

SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "gt", "groundtruth", "truth", "ann", "anno", "annot"),
    *("annotation", "annotations", "seg", "segmentation", "segmentations"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "rgb"}
PREVIEW_WORDS = {
    *("vis", "viz", "visualization", "visualisation", "overlay", "overlays", "preview", "previews"),
    *("thumb", "thumbs", "thumbnail", "thumbnails"),
}
# Files with these words are stored next to the images or the masks, and are usually neither.
AUXILIARY_WORDS = PREVIEW_WORDS | {
    *("depth", "superpixels", "human", "fov", "object", "instance", "instances", "color", "colour"),
    *("pred", "prediction", "predictions"),
}
_SPLIT_BY_ALIAS = {alias: split for split, aliases in SPLIT_ALIASES.items() for alias in aliases}
_SPLIT_BY_ALIAS |= {"validate": "val", "eval": "test", "evaluation": "test"}
_SPLIT_PATTERN = "|".join(sorted(_SPLIT_BY_ALIAS, key=len, reverse=True))
_ROLE_PATTERN = r"annot\w*|data(?:set)?|set|images?|imgs?|masks?|labels?|gt|val"
# A split and a role without a separator, as in trainannot.
_COMPOUND_WORD = re.compile(
    rf"({_SPLIT_PATTERN})({_ROLE_PATTERN})|({_ROLE_PATTERN})({_SPLIT_PATTERN})"
)
_NNUNET_SUFFIX = re.compile(r"(?<=images|labels)(Tr|Ts|Val)$")
_NNUNET_REPLACEMENTS = {"Tr": "_train", "Ts": "_test", "Val": "_val"}
# A long run of hexadecimal digits is one word.
_WORD = re.compile(r"(?=\d*[a-f])[0-9a-f]{12,}|\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")


@functools.lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Returns the lower-case words and numbers of `name`, without split aliases or leading zeros."""
    name = _NNUNET_SUFFIX.sub(lambda match: _NNUNET_REPLACEMENTS[match[0]], name)
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        compound = _COMPOUND_WORD.fullmatch(word)
        words += filter(None, compound.groups()) if compound else [word]
    return tuple(
        (word.lstrip("0") or "0") if word.isdecimal() else _SPLIT_BY_ALIAS.get(word, word)
        for word in words
    )


def parse_split(name: str) -> str | None:
    """Returns the split in `name`, as in `val2017`; `None` for none or two, as in `trainval`."""
    splits = SPLIT_ALIASES.keys() & tokenize_name(name)
    return splits.pop() if len(splits) == 1 else None


def find_first_split(names: Sequence[str]) -> str | None:
    """Returns the split of the first of `names` that has one."""
    return next(filter(None, map(parse_split, names)), None)


def assign_splits(paths: Sequence[Sequence[str]]) -> list[str | None]:
    """Returns each path's split: the first one after the prefix that all `paths` have in common.

    If no path has one there, all get the last split in that prefix. Each path is a sequence of
    components.
    """
    if not paths:
        return []
    prefix_length = 0
    for components in zip(*paths, strict=False):
        if len(set(components)) > 1:
            break
        prefix_length += 1
    splits = [find_first_split(path[prefix_length:]) for path in paths]
    if any(splits):
        return splits
    return [find_first_split(paths[0][:prefix_length][::-1])] * len(paths)
