"""Compares a checkpoint's class names with a dataset's, allowing for differences in spelling."""

import difflib
import re
from collections.abc import Sequence

_MIN_SIMILAR_FRACTION = 0.75
_PLACEHOLDER = re.compile(r"class \d+|#[0-9a-f]{6}")


def is_same_class_list(checkpoint_names: Sequence[str], dataset_names: Sequence[str]) -> bool:
    """Returns whether most names are similar at each index, and no class has another's index."""
    if len(checkpoint_names) != len(dataset_names):
        return False
    if all(map(_PLACEHOLDER.fullmatch, dataset_names)):
        return True  # placeholder names cannot contradict the checkpoint's
    checkpoint_synonyms = [_split_synonyms(name) for name in checkpoint_names]
    mismatched = [
        words
        for words, checkpoint_words in zip(
            map(_split_synonyms, dataset_names), checkpoint_synonyms, strict=True
        )
        if not any(_is_similar(a, b) for a in words for b in checkpoint_words)
    ]
    is_reordered = any(
        set(words) & set(other) for words in mismatched for other in checkpoint_synonyms
    )
    return not is_reordered and len(mismatched) <= (1 - _MIN_SIMILAR_FRACTION) * len(dataset_names)


def _split_synonyms(name: str) -> list[str]:
    return [re.sub(r"[\W_]", "", word) for word in re.split(r"[,;/]", name.casefold())]


def _is_similar(first: str, second: str) -> bool:
    return difflib.SequenceMatcher(None, first, second).ratio() >= 0.8
