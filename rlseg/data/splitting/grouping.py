"""Decides which examples stay in one split, and which directories are strata."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rlseg.data.pairs import Pair
from rlseg.utils.errors import UserError, check_argument

LabelValues = Mapping[Pair, set[Hashable]]
_CATEGORY_WORD = re.compile(r"class|type|categor|defect|grade|kind|label", re.IGNORECASE)
_MAX_NAMED_CATEGORIES = 12  # more directories than this, with similar labels, are individuals
_MAX_HOLDOUT_FRACTION = 0.4  # groups that are all larger cannot be held out


class Grouping(NamedTuple):
    """The group and the stratum of each example that has one.

    Attributes:
        groups: Examples with equal keys stay in one split.
        strata: Each key is represented in both splits where possible.
        description: A sentence for the user, or an empty string.
    """

    groups: Mapping[Pair, str] = {}
    strata: Mapping[Pair, str] = {}
    description: str = ""


def group_examples(root: Path, label_values: LabelValues, group_by: str | None) -> Grouping:
    """Groups examples by their image paths.

    Args:
        root: The data directory.
        label_values: The label values that each example contains.
        group_by: 'directory', 'image', a regular expression, or None to infer the grouping.
    """
    paths = {pair: _get_relative_path(pair.image, root) for pair in label_values}
    directories = {pair: str(path.parent) for pair, path in paths.items()}
    if group_by == "directory":
        return Grouping(directories)
    if group_by == "image":
        return Grouping({}, directories)
    if group_by is not None:
        return Grouping(_match_groups(group_by, paths), directories)
    return _infer_grouping(paths, label_values)


def _get_relative_path(path: Path, root: Path) -> PurePosixPath:
    return PurePosixPath((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def _match_groups(pattern: str, paths: Mapping[Pair, PurePosixPath]) -> dict[Pair, str]:
    expected = "DataSource.group_by must be 'directory', 'image' or a regular expression"
    try:
        matches = {pair: re.search(pattern, str(path)) for pair, path in paths.items()}
    except (re.error, TypeError) as error:
        raise UserError(f"{expected}, not {pattern!r} ({error}).") from None
    check_argument(
        any(matches.values()),
        f"{expected}. {pattern!r} matches no image path, such as {next(iter(paths.values()))}.",
    )
    return {pair: repr(match.groups() or match[0]) for pair, match in matches.items() if match}


def _infer_grouping(paths: Mapping[Pair, PurePosixPath], label_values: LabelValues) -> Grouping:
    """Groups by the outermost directory level that identifies individuals, if there is one."""
    strata = dict.fromkeys(paths, "")
    for depth in range(1, max(len(path.parts) for path in paths.values())):
        directories = {pair: "/".join(path.parts[:-1][:depth]) for pair, path in paths.items()}
        sizes = Counter(directories.values())
        is_new_level = len(sizes) > len(set(strata.values()))
        can_hold_out = min(sizes.values()) <= _MAX_HOLDOUT_FRACTION * len(paths)
        if is_new_level and can_hold_out and _are_individuals(directories, paths, label_values):
            description = (
                f"Each of {len(sizes):,} directories such as {max(sizes, key=sizes.__getitem__)} "
                "stays in one split (DataSource.group_by = 'image' separates their images)."
            )
            return Grouping(directories, strata, description if len(sizes) < len(paths) else "")
        strata = directories
    if len(names := set(strata.values())) == 1:
        return Grouping()
    description = (
        f"Each of {len(names):,} directories such as {max(names)} contributes to both splits. If "
        "they are parts or patients, set DataSource.group_by = 'directory'."
    )
    return Grouping({}, strata, description)


def _are_individuals(
    directories: Mapping[Pair, str], paths: Mapping[Pair, PurePosixPath], label_values: LabelValues
) -> bool:
    """Returns whether sibling directories are parts or patients, as opposed to categories."""
    names = [directory.rpartition("/")[2] for directory in set(directories.values())]
    has_category_words = sum(bool(_CATEGORY_WORD.search(name)) for name in names) > len(names) / 2
    if has_category_words or _have_distinct_classes(directories, label_values):
        return False
    are_numbered = sum(bool(re.search(r"\d", name)) for name in names) > len(names) / 2
    # Every part has a front.png, whereas the files of a category are only numbered.
    stems = Counter(path.stem for path in set(paths.values()) if not re.search(r"\d", path.stem))
    have_common_view_names = max(stems.values(), default=0) > len(names) / 2
    return are_numbered or have_common_view_names or len(set(names)) > _MAX_NAMED_CATEGORIES


def _have_distinct_classes(directories: Mapping[Pair, str], label_values: LabelValues) -> bool:
    """Returns whether most directories have a label value that no other directory has."""
    directories_by_value = defaultdict(set)
    for pair, directory in directories.items():
        for value in label_values[pair]:
            directories_by_value[value].add(directory)
    owners = {min(names) for names in directories_by_value.values() if len(names) == 1}
    return len(owners) > len(set(directories.values())) / 2
