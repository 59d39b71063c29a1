"""Extracting a backbone from the state dict of a model that wraps it."""

from pathlib import Path

from rlseg.backbones.pretrained import Arrays
from rlseg.utils.errors import check_argument, format_list


def find_key_prefix(path: Path, state: Arrays, marker_key: str) -> str | None:
    """Returns the prefix of `marker_key` in `state`, such as "dinov2." or "", or None if absent."""
    prefixes = sorted(
        key.removesuffix(marker_key) for key in state if f".{key}".endswith(f".{marker_key}")
    )
    check_argument(
        len(prefixes) < 2,
        f"{path} contains {len(prefixes)} backbones. Save only one of these key prefixes:"
        f"{format_list([repr(prefix) for prefix in prefixes])}",
    )
    return prefixes[0] if prefixes else None


def select_by_prefix(state: Arrays, prefix: str) -> Arrays:
    """Returns the arrays whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
