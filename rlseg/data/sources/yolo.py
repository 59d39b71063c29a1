"""Reads YOLO: a text file for each image, with a class index and a polygon on each line."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import gin
import numpy as np

from rlseg.data.labels.class_tables import read_class_table
from rlseg.data.labels.rasterization import BOX
from rlseg.data.labels.regions import PillowShape
from rlseg.data.pairs import Drawing, Region
from rlseg.data.sources.annotations import Annotated, check_has_outlines, collect
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult
from rlseg.data.sources.pairing.pair_lists import read_list_lines
from rlseg.data.sources.path_tokens import MASK_WORDS, SPLIT_ALIASES, find_first_split
from rlseg.utils.documents import read_document, read_yaml
from rlseg.utils.errors import UserError, check_argument

_MAX_LABEL_FILE_BYTES = 2**26
_MAX_DISTANCE_FROM_CENTRE = 0.75  # in image sizes, so a point may lie 0.25 outside the image
_LABEL_LINE = re.compile(r"^\s*\d+(\.0*)?([ \t]+[-+.,\deE]+){4,}\s*$", re.MULTILINE)


@gin.configurable
@dataclass(frozen=True)
class Yolo:
    """Reads `labels/x.txt` for `images/x.jpg`. An empty or absent file means all background."""

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        text_files = set(listing.label_files(".txt"))
        label_paths = {
            image: _find_label_file(image, text_files, listing.verify)
            for image in listing.image_files
        }
        label_files = {image: path for image, path in label_paths.items() if path in text_files}
        yaml_path, settings = read_settings(listing)
        if not any(yaml_path or _has_label_line(path) for path in label_files.values()):
            return None
        check_argument(
            "kpt_shape" not in settings, f"{yaml_path} is for keypoints. Export polygons instead."
        )
        class_names = read_class_names(listing, yaml_path, settings)
        splits = read_splits(listing, yaml_path, settings) if yaml_path else {}
        images = _select_images(listing, label_paths, label_files, splits)
        if not images:
            return None
        annotated = []
        for image in images:
            regions = _read_regions(label_files[image], class_names) if image in label_files else []
            split = splits.get(image, "")
            annotated.append(Annotated(label_paths[image], image, Drawing(regions), split))
        region_names = [region.name for entry in annotated for region in entry.drawing.regions]
        box_count = region_names.count(BOX)
        label_directory = next(iter(label_files.values())).parent
        check_has_outlines(label_directory, box_count, len(region_names) - box_count)
        result = collect("YOLO polygons", listing, annotated, list(class_names.values()))
        if unlabelled_count := sum(image not in label_files for image in images):
            result.notes.append(
                f"{unlabelled_count:,} images have no label file, so they are all background."
            )
        if listing.images is None:
            _report_unpaired(listing, result, text_files, set(label_files.values()))
        return result


def replace_images_directory(image: Path, name: str, ignore_case: bool = False) -> Path:
    """Replaces the last directory named `images` with `name`, as Ultralytics does."""
    parts = list(image.parts)
    for index, part in reversed(list(enumerate(parts))):
        if (part.lower() if ignore_case else part) == "images":
            parts[index] = name.title() if part == "Images" else name
            break
    return Path(*parts)


def read_settings(listing: DirectoryListing) -> tuple[Path | None, dict]:
    """Returns the path and content of data.yaml: the shallowest YAML file that has `names`."""
    paths = [path for path in listing.files if path.suffix.lower() in (".yaml", ".yml")]
    for path in sorted(paths, key=lambda path: (len(path.parts), path.stem != "data")):
        if "names" in read_document(path):
            settings = read_yaml(path)
            if isinstance(settings, dict) and "names" in settings:
                return path, settings
    return None, {}


def read_class_names(
    listing: DirectoryListing, yaml_path: Path | None, settings: dict
) -> dict[int, str]:
    """Returns the class names by index, from data.yaml or else from classes.txt or obj.names."""
    if yaml_path is None:
        tables = [path for path in listing.files if path.name in ("classes.txt", "obj.names")]
        return {entry.value: entry.name for entry in read_class_table(tables[0])} if tables else {}
    names = settings["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    check_argument(
        isinstance(names, dict)
        and names
        and all(re.fullmatch(r"\d{1,9}", key) for key in names)
        and all(isinstance(name, str) and name.strip() for name in names.values())
        and settings.get("nc", str(len(names))) == str(len(names)),
        f"In {yaml_path}, `names` must be a list of names or a map from indices to names, with "
        "`nc` entries.",
    )
    return dict(sorted((int(key), name) for key, name in names.items()))


def read_splits(listing: DirectoryListing, yaml_path: Path, settings: dict) -> dict[Path, str]:
    """Returns the split of each image that data.yaml lists. `train` wins a tie."""
    depth = None if listing.verify else 1  # run format 2 did not search subdirectories
    ancestors = {image: list(image.parents)[:depth] for image in listing.image_files}
    directories = {directory for paths in ancestors.values() for directory in paths}
    prefix = settings.get("path", "") if listing.verify else ""
    split_by_path: dict[Path, str] = {}
    for split, aliases in SPLIT_ALIASES.items():
        keys = aliases if listing.verify else (split,)
        entries: object = next(filter(None, map(settings.get, keys)), [])
        for entry in entries if isinstance(entries, list) else [entries]:
            for path in _resolve_split_entry(listing, yaml_path, f"{prefix}/{entry}", directories):
                split_by_path.setdefault(path, split)
    return {
        image: split
        for image, paths in ancestors.items()
        if (split := next(filter(None, map(split_by_path.get, [image, *paths])), ""))
    }


def _resolve_split_entry(
    listing: DirectoryListing, yaml_path: Path, entry: str, directories: set[Path]
) -> list[Path]:
    """Returns the directory that `entry` names, or the list file and the images in it."""
    parts = [part for part in re.split(r"[/\\]", entry) if part.strip(".")]
    # The path is often from another machine, so only its longest existing tail is used.
    for start in range(len(parts)):
        path = yaml_path.parent.joinpath(*parts[start:])
        if path in directories:
            return [path]
        if path in listing.files:
            lines = read_list_lines(path).values()
            return [path, *filter(None, (listing.locate_image(line, yaml_path) for line in lines))]
    return []


def _find_label_file(image: Path, text_files: set[Path], prefers_labels_directory: bool) -> Path:
    """Returns the label file of `image`, or its conventional path if it is not in `text_files`."""
    sibling = image.with_suffix(".txt")
    exact = replace_images_directory(sibling, "labels")
    caseless = replace_images_directory(sibling, "labels", ignore_case=True)
    candidates = (exact, caseless, sibling) if prefers_labels_directory else (sibling,)
    return next((path for path in candidates if path in text_files), caseless)


def _has_label_line(path: Path) -> bool:
    return bool(_LABEL_LINE.search(read_document(path, _MAX_LABEL_FILE_BYTES)))


def _select_images(
    listing: DirectoryListing,
    candidates: Iterable[Path],
    labelled: Collection[Path],
    splits: dict[Path, str],
) -> list[Path]:
    """Returns the `candidates` that belong to the data set, with or without a label file."""
    if listing.verify and listing.images is None and "train" in splits.values():
        # A split without any label file is unlabelled, as a benchmark's test split is.
        labelled_splits = {splits.get(image) for image in labelled} - {None}
        images = [image for image in candidates if splits.get(image) in labelled_splits]
    else:
        # Without a declaration, a missing file means background only next to labelled images.
        directories = {image.parent for image in labelled}
        images = [image for image in candidates if image.parent in directories]
    if not listing.verify:
        return images
    stems = {image.with_suffix("") for image in labelled}
    return [image for image in images if image in labelled or not _is_mask_name(image, stems)]


def _is_mask_name(path: Path, labelled_stems: set[Path]) -> bool:
    """Returns whether `path` is x_mask.png next to a labelled x.jpg."""
    stem, _, suffix = path.stem.rpartition("_")
    return suffix.lower() in MASK_WORDS and path.parent / stem in labelled_stems


def _report_unpaired(
    listing: DirectoryListing, result: DiscoveryResult, text_files: set[Path], paired: set[Path]
) -> None:
    """Adds a problem to `result` for each file in a label directory that has labels but no image."""
    image_directories = {image.parent for image in listing.image_files}
    label_directories = {path.parent for path in paired} - image_directories
    for path in sorted(text_files - paired):
        if path.parent in label_directories and _has_label_line(path):
            split = find_first_split(listing.get_parts(path)[:-1])
            result.add_problem(split, f"{path} has no image. Add the image, or remove the file.")


def _read_regions(path: Path, class_names: dict[int, str]) -> list[Region]:
    regions: list[Region] = []
    for line_number, line in enumerate(read_document(path, _MAX_LABEL_FILE_BYTES).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            regions.append(_parse_region(np.array(line.split(), float), class_names))
        except ValueError as error:
            message = f"{path}, line {line_number}: {error}. Fix or delete the line."
            raise UserError(message) from None
    return regions


def _parse_region(values: np.ndarray, class_names: dict[int, str]) -> Region:
    index = values[0]
    coordinates = values[1:]
    if not (index.is_integer() and index >= 0 and (index in class_names or not class_names)):
        raise ValueError(f"there is no class {index:g}")
    is_in_range = np.all(abs(coordinates - 0.5) < _MAX_DISTANCE_FROM_CENTRE)
    if len(coordinates) % 2 or len(coordinates) < 4 or not is_in_range:
        raise ValueError("expected a class index, and then pairs of x and y from 0 to 1")
    if len(coordinates) == 4:
        centre = coordinates[:2]
        half_size = abs(coordinates[2:]) / 2
        corners = np.append(centre - half_size, centre + half_size)
        return PillowShape(BOX, "rectangle", corners, relative=True)
    name = class_names.get(int(index), f"class {index:g}")
    return PillowShape(name, "polygon", coordinates, relative=True, trace_edges=True)
