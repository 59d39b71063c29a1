"""Reads name lists: text files that name the images, or image directories, of a split."""

from collections import defaultdict
from pathlib import Path

from rlseg.data.image_io.images import SUFFIXES
from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult
from rlseg.data.sources.pairing.pair_lists import find_split_files, is_pair_list, read_list_lines
from rlseg.data.sources.path_tokens import SPLIT_ALIASES, parse_split, tokenize_name

_MAX_STEM_WORDS = 3


def read_name_list(path: Path) -> list[str]:
    """Returns the listed names, with forward slashes and without image extensions."""
    names = (line.strip('"').replace("\\", "/") for line in read_list_lines(path).values())
    return [name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name for name in names]


def find_name_lists(listing: DirectoryListing) -> dict[str, list[Path]]:
    """Returns each split's name lists. Without one for train, lists like `trainval` are used."""
    paths_by_directory = defaultdict(list)
    for path in filter(_has_list_name, listing.files):
        paths_by_directory[path.parent].append(path)
    if not paths_by_directory:
        return {}
    # VOC has lists for its other tasks too.
    directory = min(
        paths_by_directory,
        key=lambda path: ("segmentation" not in path.name.lower(), len(path.parts), path),
    )
    paths = [path for path in paths_by_directory[directory] if not is_pair_list(path)]
    name_lists = {
        split: [path for path in paths if parse_split(path.stem) == split]
        for split in SPLIT_ALIASES
    }
    name_lists |= {split: [path] for split, path in find_split_files(paths).items()}
    if not name_lists["train"]:
        name_lists["train"] = [path for path in paths if not parse_split(path.stem)]
    return {split: files for split, files in name_lists.items() if files}


def apply_name_lists(
    result: DiscoveryResult, pairs: list[Pair], name_lists: dict[str, list[Path]]
) -> bool:
    """Adds `pairs` to `result` in the splits that `name_lists` declare.

    Returns:
        False, with `result` unchanged, if the lists name none of `pairs`.
    """
    pairs_by_name = defaultdict(list)
    pairs_by_directory = defaultdict(list)
    for pair in pairs:
        parts = [*pair.image.parts[:-1], pair.image.stem]
        pairs_by_directory[pair.image.parent.name].append(pair)
        for start in range(1, len(parts)):
            pairs_by_name["/".join(parts[start:])].append(pair)

    def resolve_name(name: str) -> list[Pair]:
        # A name may be followed by numbers, or start with another machine's directories.
        for variant in (name, name.partition(" ")[0], name.rpartition("/")[2]):
            if len(pairs_by_name.get(variant, ())) == 1:
                return pairs_by_name[variant]
        return pairs_by_directory.get(name, [])

    names_by_split = {
        split: [name for path in paths for name in read_name_list(path)]
        for split, paths in name_lists.items()
    }
    splits = {
        split: [pair for name in dict.fromkeys(names) for pair in resolve_name(name)]
        for split, names in names_by_split.items()
    }
    if not any(splits.values()):
        return False
    if not any(parse_split(path.stem) for path in name_lists.get("train", [])):
        # Without a list for training alone, the pairs in no other split are for training.
        held_out = {*splits.get("val", []), *splits.get("test", [])}
        splits["train"] = [pair for pair in splits.get("train", pairs) if pair not in held_out]
    result.splits.update({split: listed for split, listed in splits.items() if listed})
    for split in names_by_split.keys() - {"test"}:  # a benchmark's test labels are not published
        for name in names_by_split[split]:
            if not resolve_name(name):
                problem = f"{name} is listed for {split}, but matches no image with a mask."
                result.add_problem(split, problem)
    file_names = [path.name for paths in name_lists.values() for path in paths]
    result.description += ", " + ", ".join(file_names)
    return True


def _has_list_name(path: Path) -> bool:
    """Returns whether `path` is a text file named after a split, or one of VOC's lists."""
    if path.suffix.lower() != ".txt":
        return False
    words = set(tokenize_name(path.stem))
    is_split_name = not words.isdisjoint(SPLIT_ALIASES) and len(words) <= _MAX_STEM_WORDS
    return is_split_name or path.parts[-3:-1] == ("ImageSets", "Segmentation")
