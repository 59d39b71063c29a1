"""Finds the input images, and allocates a unique file stem for each one's results."""

import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlseg.data.image_io.images import list_images
from rlseg.utils.errors import check_argument
from rlseg.utils.output_manifest import OutputManifest

IMAGE_SUBDIRECTORIES = ("masks", "overlays", "uncertain", "dataset_masks")
ANNOTATION_SUBDIRECTORY = "annotations"


class InputImage(NamedTuple):
    """An input file. `name` is its path relative to the common parent directory of all inputs."""

    path: Path
    name: Path


def find_inputs(arguments: Sequence[Path], output_dir: Path) -> list[InputImage]:
    """Lists the images of files, directories and glob patterns, except results in `output_dir`.

    Patterns are expanded here because Windows shells do not expand them.
    """
    result_directories = [
        _make_absolute(output_dir / subdirectory)
        for subdirectory in (*IMAGE_SUBDIRECTORIES, ANNOTATION_SUBDIRECTORY)
    ]
    paths_by_key: dict[Path, Path] = {}
    directory_parts = []
    for argument in arguments:
        matches = [] if argument.exists() else sorted(map(Path, glob.glob(str(argument))))
        for path in matches or [argument]:
            images = _list_input_images(path, result_directories) if path.is_dir() else [path]
            directory_parts.append(_make_absolute(path if path.is_dir() else path.parent).parts)
            for image in images:
                paths_by_key.setdefault(image.parent.resolve() / image.name, image)
    levels = zip(*directory_parts, strict=False)
    prefix_length = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [
        InputImage(path, _strip_common_prefix(_make_absolute(path), prefix_length))
        for path in paths_by_key.values()
    ]


class StemAllocator:
    """Allocates stems that are unique even on a case-insensitive file system."""

    def __init__(self, inputs: Iterable[InputImage]) -> None:
        self._input_stems = {_fold_case(image.name.with_suffix("")) for image in inputs}
        self._allocated_stems: set[str] = set()

    def allocate(
        self, image: InputImage, is_available: Callable[[Path], bool] = lambda _: True
    ) -> Path:
        """Reserves the input's stem or, if that is unavailable, the first available `stem-N`."""
        input_stem = image.name.with_suffix("")
        numbered_stems = (
            stem
            for stem in generate_numbered_stems(input_stem)
            if _fold_case(stem) not in self._input_stems
        )
        candidates = (
            stem
            for stem in itertools.chain([input_stem], numbered_stems)
            if _fold_case(stem) not in self._allocated_stems
        )
        stem = next(filter(is_available, candidates))
        self._allocated_stems.add(_fold_case(stem))
        return stem


def find_summary_path(manifest: OutputManifest, stem: Path, suffix: str) -> Path:
    """Returns the unmodified file `stem[-N]suffix` to update, or else the first unused such path."""
    existing_paths = sorted(stem.parent.glob(f"{stem.name}*{suffix}"))
    candidates = (
        append_suffix(name, suffix)
        for name in itertools.chain([stem], generate_numbered_stems(stem))
    )
    return next(filter(manifest.is_replaceable, itertools.chain(existing_paths, candidates)))


def generate_numbered_stems(stem: Path) -> Iterator[Path]:
    return (append_suffix(stem, f"-{number}") for number in itertools.count(2))


def append_suffix(stem: Path, suffix: str) -> Path:
    """Appends `suffix` to `stem`. Unlike `Path.with_suffix`, it preserves dots in the stem."""
    return stem.with_name(stem.name + suffix)


def _list_input_images(directory: Path, result_directories: Sequence[Path]) -> list[Path]:
    # A result directory is not skipped if the user passed it, or a directory inside it.
    skipped = [
        path.resolve() for path in result_directories if not _is_inside(directory, [path.resolve()])
    ]
    images = [path for path in list_images(directory) if not _is_inside(path.parent, skipped)]
    check_argument(images, f"{directory} contains no images.")
    return images


def _is_inside(path: Path, directories: Sequence[Path]) -> bool:
    return any(map(path.resolve().is_relative_to, directories))


def _strip_common_prefix(path: Path, prefix_length: int) -> Path:
    """Drops the first `prefix_length` parts. If that is 0, the drive becomes a directory name."""
    first, *rest = path.parts[prefix_length:]
    return Path(first if prefix_length else "".join(filter(str.isalnum, first)), *rest)


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _fold_case(stem: Path) -> str:
    return str(stem).casefold()
