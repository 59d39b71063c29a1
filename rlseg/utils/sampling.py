"""Deterministic subsets of a sequence."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Returns up to `count` items, from the centres of equal intervals."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def sample_at_odd_stride(items: Sequence[Item], count: int) -> list[Item]:
    """Returns up to `count` items at an odd stride, so that alternating types both occur."""
    return list(items[:: len(items) // count | 1][:count])
