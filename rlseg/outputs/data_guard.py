"""Keeps predictions out of datasets, where they would be read as labels."""

import re
from collections.abc import Collection
from pathlib import Path

from rlseg.data.image_io.images import list_images
from rlseg.outputs.legacy_outputs import read_source_hash
from rlseg.utils.errors import UserError
from rlseg.utils.output_manifest import OutputManifest

_IMAGE_DIRECTORY_PATTERN = re.compile(
    r"images|imgs?|img_dir|jpegimages|leftimg8bit|train|val|test", re.IGNORECASE
)
_LABEL_DIRECTORY_PATTERN = re.compile(
    r"masks|annotations|(.*_)?labels|ann_dir|segmentationclass|gtfine|.*annot", re.IGNORECASE
)


def check_outside_dataset(manifest: OutputManifest, inputs: Collection[Path]) -> None:
    """Raises UserError if the output directory is a dataset, or is inside its images or labels."""
    directory = manifest.directory
    labels = (
        _find_enclosing_dataset(directory.resolve())
        or _find_label_subdirectory(manifest)
        or _find_unknown_masks(manifest, inputs)
        or _find_sidecar_annotations(directory)
    )
    if labels:
        raise UserError(
            f"--output_dir {directory} would mix predictions with the labels in {labels}. "
            "Choose a separate directory, such as --output_dir predictions."
        )


def _find_enclosing_dataset(directory: Path) -> Path | None:
    for ancestor in (directory, *directory.parents):
        if _LABEL_DIRECTORY_PATTERN.fullmatch(ancestor.name) and _list_subdirectories(
            ancestor.parent, _IMAGE_DIRECTORY_PATTERN
        ):
            return ancestor
        if _IMAGE_DIRECTORY_PATTERN.fullmatch(ancestor.name) and (
            labels := _list_subdirectories(ancestor.parent, _LABEL_DIRECTORY_PATTERN)
        ):
            return labels[0]
    return None


def _find_label_subdirectory(manifest: OutputManifest) -> Path | None:
    """Returns a label directory next to an image directory. Edited predictions count as labels."""
    if not _list_subdirectories(manifest.directory, _IMAGE_DIRECTORY_PATTERN):
        return None
    for label_directory in _list_subdirectories(manifest.directory, _LABEL_DIRECTORY_PATTERN):
        for path in filter(Path.is_file, label_directory.rglob("[!.]*")):
            if not (manifest.is_unchanged(path) or _is_unrecorded_result(manifest, path)):
                return label_directory
    return None


def _find_unknown_masks(manifest: OutputManifest, inputs: Collection[Path]) -> Path | None:
    """Returns `masks/` if it has more than one image that is neither a result nor an input."""
    mask_directory = manifest.directory / "masks"
    input_paths = {path.resolve() for path in inputs}
    unknown_paths = [
        path
        for path in list_images(mask_directory)
        if not manifest.has_record(path) and path.resolve() not in input_paths
    ]
    return mask_directory if sum(not read_source_hash(path) for path in unknown_paths) > 1 else None


def _is_unrecorded_result(manifest: OutputManifest, path: Path) -> bool:
    return not manifest.has_record(path) and bool(read_source_hash(path))


def _find_sidecar_annotations(directory: Path) -> Path | None:
    """Returns `directory` if it has annotation files next to their images."""
    files = set(directory.glob("*"))
    for path in files:
        sidecar_paths = path.with_suffix(".json"), path.with_name(f"{path.stem}_mask.png")
        is_image = path.suffix.lower() in (".jpg", ".jpeg", ".png", ".tif", ".tiff")
        if path.name.endswith(".coco.json") or (is_image and files.intersection(sidecar_paths)):
            return directory
    return None


def _list_subdirectories(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [
        path
        for path in sorted(directory.glob("*"))
        if pattern.fullmatch(path.name) and path.is_dir()
    ]
