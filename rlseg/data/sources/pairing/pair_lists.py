"""Reads pair lists: text files with an image path and a mask path on each line."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DiscoveryResult
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.utils.documents import read_document
from rlseg.utils.errors import UserError, check_argument

# The suffix ends a path, so spaces in it need no quotes.
_PATH_PATTERN = rf"""["'“]?(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))["'”]?"""
_PAIR_LINE = re.compile(rf"{_PATH_PATTERN}[\s,;]+{_PATH_PATTERN}[\s,;]*", re.IGNORECASE)
_MAX_LINE_LENGTH = 2000


def read_list_lines(path: Path) -> dict[int, str]:
    """Returns a list file's lines by line number, without blank lines and comments."""
    check_argument(path.is_file(), f"The list file {path} is missing.")
    lines = {}
    for line_number, line in enumerate(map(str.strip, read_document(path).split("\n")), 1):
        if line.strip(',; \t"') and not line.startswith("#"):
            lines[line_number] = line
    check_argument(
        max(map(len, lines.values()), default=0) <= _MAX_LINE_LENGTH,
        f"{path} has a line of over {_MAX_LINE_LENGTH} characters.",
    )
    check_argument("\0" not in "".join(lines.values()), f"{path} is not text. Save it as UTF-8.")
    return lines


def is_pair_list(path: Path) -> bool:
    """Returns whether any line of the file has an image path and a mask path."""
    return any(map(_PAIR_LINE.fullmatch, read_list_lines(path).values()))


def read_pair_list(path: Path, roots: Sequence[Path]) -> list[Pair]:
    """Returns the listed pairs, resolved against `roots` in order of preference."""
    rows = []
    names_by_directory = defaultdict(list)
    for line_number, line in read_list_lines(path).items():
        match = _PAIR_LINE.fullmatch(line)
        if not match:
            raise UserError(
                f"{path}, line {line_number}: expected an image path and a mask path, got {line!r}. "
                "Fix the line, or comment it out with #."
            )
        row = []
        for listed_path in match.groups():
            directory, _, name = listed_path.replace("\\", "/").rpartition("/")
            names_by_directory[directory].append(name)
            row.append((directory, name))
        rows.append(row)
    check_argument(rows, f"The list file {path} is empty.")
    resolved = {
        directory: _resolve_directory(directory, names, roots)
        for directory, names in names_by_directory.items()
    }
    return [
        Pair(resolved[image_directory] / image_name, resolved[mask_directory] / mask_name)
        for (image_directory, image_name), (mask_directory, mask_name) in rows
    ]


def apply_pair_list(result: DiscoveryResult, split: str, path: Path, roots: Sequence[Path]) -> None:
    """Sets `split` to the listed pairs, and removes their images from an unlisted train split."""
    result.splits[split] = read_pair_list(path, roots)
    result.problems.pop(split, None)
    result.listed_splits.add(split)
    if "train" in result.splits and "train" not in result.listed_splits:
        held_out = {pair.image for pair in result.splits[split]}
        train_pairs = result.splits["train"]
        result.splits["train"] = [pair for pair in train_pairs if pair.image not in held_out]
    result.description = ", ".join(filter(None, (result.description, path.name)))


def find_split_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Returns, by split, the text file among `paths` whose stem is an alias of that split."""
    files = {path.stem.lower(): path for path in paths if path.suffix.lower() == ".txt"}
    return {
        split: files[alias]
        for split, aliases in SPLIT_ALIASES.items()
        for alias in aliases
        if alias in files
    }


def _resolve_directory(directory: str, file_names: list[str], roots: Sequence[Path]) -> Path:
    """Returns the longest tail of `directory` under `roots` that contains any of `file_names`.

    Tails are tried because lists often have another machine's path prefixes.
    """
    parts = PurePosixPath(directory.lstrip("/")).parts
    candidates = [
        root.joinpath(*parts[start:]) for start in range(max(len(parts), 1)) for root in roots
    ]
    if Path(directory).is_absolute():
        candidates.insert(0, Path(directory))
    existing = [path for path in candidates if os.path.isdir(path)]
    for path in existing:
        if any(os.path.isfile(path / name) for name in file_names):
            return path
    same_name_roots = [root for root in roots if parts[-1:] == (root.name,)]
    return [*same_name_roots, *existing, roots[0].joinpath(*parts)][0]
