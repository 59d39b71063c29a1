"""Display names that distinguish images with the same file name."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from rlseg.data.pairs import Pair, escape_non_utf8


def get_display_names(pairs: Sequence[Pair]) -> list[str]:
    """Returns each pair's name, prefixed by the fewest parent directories that make it unique."""
    prefixes = {}
    ambiguous_paths = {pair.image for pair in pairs}
    depth = 1
    while ambiguous_paths:
        suffix_counts = Counter(path.parts[-depth:] for path in ambiguous_paths)
        for path in ambiguous_paths:
            if suffix_counts[path.parts[-depth:]] == 1:
                suffix = PurePath(*path.parts[-depth:]).as_posix()
                prefixes[path] = escape_non_utf8(suffix.removesuffix(path.name))
        ambiguous_paths.difference_update(prefixes)
        depth += 1
    return [prefixes[pair.image] + pair.name for pair in pairs]
