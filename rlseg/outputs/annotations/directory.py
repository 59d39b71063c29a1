"""Writes images with pre-annotations, which users correct and then train on."""

import logging
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from rlseg.outputs.annotations.formats import FORMATS, PreAnnotation
from rlseg.outputs.annotations.outlines import trace_outlines
from rlseg.outputs.names import (
    ANNOTATION_SUBDIRECTORY,
    InputImage,
    StemAllocator,
    append_suffix,
)
from rlseg.utils.errors import check_argument
from rlseg.utils.output_directory import Transaction
from rlseg.utils.output_manifest import OutputManifest

logger = logging.getLogger(__name__)

_SUFFIXES = (".png", ".jpg", ".jpeg")  # supported by every annotation tool


class AnnotationDirectory:
    """Stages files for OUTPUT/annotations, from any thread. It never replaces an edited file."""

    def __init__(
        self,
        manifest: OutputManifest,
        format: str,
        class_names: Sequence[str],
        inputs: Sequence[InputImage],
    ) -> None:
        self.path = manifest.directory / ANNOTATION_SUBDIRECTORY
        for other_format in FORMATS.keys() - {format}:
            check_argument(
                not (self.path / FORMATS[other_format].index_file_name).exists(),
                f"{self.path} contains {other_format} annotations. "
                f"Choose another --output_dir for {format}.",
            )
        self._manifest = manifest
        self._class_names = class_names
        self._format = FORMATS[format](manifest, self.path, class_names)
        self._stems = StemAllocator(inputs)
        self._stems_lock = threading.Lock()
        self._edited_images: list[Path] = []

    def stage_image(
        self,
        transaction: Transaction,
        source: InputImage,
        source_hash: str,
        image: np.ndarray,
        labels: np.ndarray | None,
        *,
        valid_mask: np.ndarray | None = None,
        slice_number: int | None = None,
    ) -> list[PreAnnotation]:
        """Stages a copy of an image, and the outlines of its labels.

        Args:
            transaction: Receives the files.
            source: The input file.
            source_hash: The hash of that file's contents.
            image: uint8 [height, width, 3], as decoded for the model.
            labels: Class indices, [height, width], or None to stage the image alone.
            valid_mask: bool [height, width], False at nodata pixels, which get no outline.
            slice_number: The position in a stack, from 1.

        Returns:
            The entries for `stage_index`: one, or none if no outlines were staged.
        """
        name = self._format.normalize_image_name(source.name)
        if slice_number is not None:
            name = name.with_stem(f"{name.stem}_{slice_number:04}")
        is_copied = slice_number is None and _is_portable(source.path)
        image_directory = self.path / self._format.image_subdirectory

        def is_available(stem: Path) -> bool:
            paths = (image_directory / append_suffix(stem, suffix) for suffix in _SUFFIXES)
            return all(self._manifest.is_replaceable(path, source_hash) for path in paths)

        with self._stems_lock:
            stem = self._stems.allocate(source._replace(name=name), is_available)
        name = append_suffix(stem, source.path.suffix.lower() if is_copied else ".png")
        if self._format.is_edited(name):
            self._edited_images.append(name)
            return []
        with transaction.stage(image_directory / name, source_hash) as staged_path:
            if is_copied:
                shutil.copyfile(source.path, staged_path)
            else:
                Image.fromarray(image).save(staged_path, "PNG", compress_level=3)
        if labels is None:
            return []
        outlines = trace_outlines(labels, self._class_names, self._format.fill_rule, valid_mask)
        annotation = PreAnnotation(name, labels.shape[1], labels.shape[0], outlines)
        self._format.stage_annotation(transaction, annotation)
        return [annotation]

    def stage_index(self, transaction: Transaction, annotations: Sequence[PreAnnotation]) -> None:
        """Stages the format's directory-wide file, updated with `annotations`."""
        self._format.stage_index(transaction, annotations)

    def log_summary(self) -> None:
        if self._edited_images:
            logger.info(f"Kept the edited annotations of {len(self._edited_images):,} images.")
        logger.info(
            f"Correct the pre-annotations in {self.path}, then pass it to train as --data_dir."
        )


def _is_portable(path: Path) -> bool:
    """Returns whether every annotation tool decodes `path` to the same pixels as the model."""
    if path.suffix.lower() not in _SUFFIXES:
        return False
    with Image.open(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return not is_rotated and image.mode in ("RGB", "L")
