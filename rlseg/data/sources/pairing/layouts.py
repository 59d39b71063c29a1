"""Pairs the files of explicitly named image and mask directories, as in published data sets."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import gin

from rlseg.data.image_io.images import COMMON_SUFFIXES, SUFFIXES, list_images
from rlseg.data.pairs import Pair
from rlseg.data.sources.label_source import DiscoveryResult
from rlseg.data.sources.pairing.name_lists import read_name_list
from rlseg.data.sources.pairing.pair_lists import find_split_files, is_pair_list
from rlseg.data.sources.path_tokens import SPLIT_ALIASES

# The stems x_mask and x.jpg both name the mask of x.
_MASK_SUFFIX = re.compile(
    rf"([_-](mask|label|seg|segmentation|gt|L)|{'|'.join(map(re.escape, SUFFIXES))})$", re.I
)
_Index = dict[str, list[Path]]  # files by their relative path without its extension


@gin.configurable
@dataclass(frozen=True)
class Layout:
    """The image and mask directories of a data set, relative to the data directory.

    Attributes:
        images: the image directory, in which `{split}` is replaced by each split's name.
        masks: the mask directory, in which `{split}` is replaced likewise.
        image_suffix: the suffix of the images' stems, which is ignored for pairing.
        mask_suffix: the suffix of the masks' stems. If it is set, other files are not masks.
        name_lists: the directory of the files that list each split's names, such as train.txt.
            It is used only if `images` has no `{split}`.
    """

    images: str
    masks: str
    image_suffix: str = ""
    mask_suffix: str = ""
    name_lists: str = "."

    def find(self, root: Path) -> DiscoveryResult | None:
        """Returns the pairs under `root`, or `None` if it does not have this layout."""
        result = DiscoveryResult(f"{self.images} with {self.masks}")
        has_split_directories = "{split}" in self.images
        aliases_by_split = SPLIT_ALIASES if has_split_directories else {"train": ("",)}
        for directory_split, aliases in aliases_by_split.items():
            indexes = next(filter(None, (self._index_split(root, name) for name in aliases)), None)
            if indexes is None:
                continue
            images, masks = indexes
            name_lists = {} if has_split_directories else _read_name_lists(root, self.name_lists)
            names_by_split = name_lists or {directory_split: sorted(images | masks)}
            for split, names in names_by_split.items():
                # A benchmark's test labels are not published.
                if split != "test" or not masks.keys().isdisjoint(names):
                    _add_pairs(result, split, names, images, masks)
        return result if result.splits else None

    def _index_split(self, root: Path, split: str) -> tuple[_Index, _Index] | None:
        """Returns the images and the masks by name, or `None` if there are no masks."""
        image_directory = _find_directory(root, self.images.format(split=split))
        mask_directory = _find_directory(root, self.masks.format(split=split))
        if image_directory is None or mask_directory is None:
            return None
        images = {
            name.removesuffix(self.image_suffix): paths
            for name, paths in _index_files(image_directory).items()
            if not (self.mask_suffix and name.endswith(self.mask_suffix))
        }
        masks: _Index = defaultdict(list)
        for name, paths in _index_files(mask_directory).items():
            if name.endswith(self.mask_suffix):
                name = name.removesuffix(self.mask_suffix)
                masks[name if name in images else _MASK_SUFFIX.sub("", name)] += paths
        return (images, dict(masks)) if masks else None


def _add_pairs(
    result: DiscoveryResult, split: str, names: list[str], images: _Index, masks: _Index
) -> None:
    result.splits[split] = []
    for name in names:
        match images.get(name, []), masks.get(name, []):
            case [image], [mask]:
                result.add_pair(split, Pair(image, mask))
            case [], []:
                result.add_problem(split, f"{name} is listed for {split}, but has no files.")
            case [], [mask, *_]:
                result.add_problem(
                    split, f"{mask} has no image. Add the image, or remove the mask."
                )
            case [*image_paths], [_, *_] as mask_paths:
                files = ", ".join(map(str, image_paths + mask_paths))
                result.add_problem(split, f"{files} have one stem. Keep one image and one mask.")


def _index_files(directory: Path) -> _Index:
    index = defaultdict(list)
    prefix_length = len(str(directory)) + 1
    for path in list_images(directory, SUFFIXES):
        name = str(path)[prefix_length:].rpartition(".")[0].replace(os.sep, "/")
        index[name].append(path)
    # A phone's x.heic often remains next to the x.jpg that was converted from it.
    return {
        name: [path for path in paths if path.suffix.lower() in COMMON_SUFFIXES] or paths
        for name, paths in index.items()
    }


def _find_directory(root: Path, relative_path: str) -> Path | None:
    """Returns the directory `relative_path` under `root`, ignoring case as Windows does."""
    path = root
    for part in Path(relative_path).parts:
        if path.is_dir() and not (path / part).is_dir():
            part = next((name for name in os.listdir(path) if name.lower() == part.lower()), part)
        path /= part
    return path if path.is_dir() else None


def _read_name_lists(root: Path, relative_path: str) -> dict[str, list[str]]:
    """Returns the names of each split that has a non-empty list in `relative_path`."""
    directory = _find_directory(root, relative_path)
    if directory is None:
        return {}
    split_files = find_split_files(directory.iterdir())
    names_by_split = {
        split: read_name_list(path) for split, path in split_files.items() if not is_pair_list(path)
    }
    if "train" not in split_files and directory != root:
        # CVAT's default.txt or VOC's trainval.txt: names in no other split are for training.
        all_names = {name for path in directory.glob("*.txt") for name in read_name_list(path)}
        names_by_split["train"] = sorted(all_names.difference(*names_by_split.values()))
    return {split: names for split, names in names_by_split.items() if names}
