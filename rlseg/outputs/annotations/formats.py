"""The file layouts in which annotation tools read pre-annotations."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rlseg.data.labels.classes import find_background_index
from rlseg.data.labels.rasterization import BACKGROUND, normalize_class_name
from rlseg.data.labels.regions import PillowShape, Polygons
from rlseg.outputs.annotations.outlines import FillRule, Outline, polygon_area
from rlseg.outputs.names import find_summary_path
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import read_text
from rlseg.utils.output_directory import Transaction
from rlseg.utils.output_manifest import OutputManifest

_CocoEntry = tuple[dict[str, Any], list[dict[str, Any]]]  # an image and its objects


class PreAnnotation(NamedTuple):
    """One image's outlines. `image` is its path relative to the format's image directory."""

    image: Path
    width: int
    height: int
    outlines: list[Outline]


class AnnotationFormat(ABC):
    """Stages the annotation files in `directory`, for the classes in `class_names`."""

    index_file_name: str  # the file that identifies a directory of this format
    image_subdirectory: str
    fill_rule: FillRule

    def __init__(
        self, manifest: OutputManifest, directory: Path, class_names: Sequence[str]
    ) -> None:
        self.manifest = manifest
        self.directory = directory
        self.class_names = class_names

    def normalize_image_name(self, name: Path) -> Path:
        """Returns the relative path to use for the copy of the input `name`."""
        return name

    @abstractmethod
    def is_edited(self, image: Path) -> bool:
        """Returns whether the user has modified or created the annotations of `image`."""

    @abstractmethod
    def stage_annotation(self, transaction: Transaction, annotation: PreAnnotation) -> None:
        """Stages the file that belongs to one image."""

    @abstractmethod
    def stage_index(self, transaction: Transaction, annotations: Sequence[PreAnnotation]) -> None:
        """Stages the directory-wide file, updated with `annotations`."""


class Labelme(AnnotationFormat):
    """Writes `x.json` beside `x.jpg`, and the names in `classes.txt`."""

    index_file_name = "classes.txt"
    image_subdirectory = "."
    fill_rule = FillRule(
        lambda name, points: PillowShape(name, "polygon", points), includes_border=True
    )

    def is_edited(self, image: Path) -> bool:
        return not self.manifest.is_replaceable(self.directory / image.with_suffix(".json"))

    def stage_annotation(self, transaction: Transaction, annotation: PreAnnotation) -> None:
        shape_defaults: dict[str, Any] = {"shape_type": "polygon", "group_id": None, "flags": {}}
        document: dict[str, Any] = {
            "version": "5.0.1",
            "flags": {},
            "shapes": [
                {"label": self.class_names[label], "points": points.tolist(), **shape_defaults}
                for label, points in annotation.outlines
            ],
            "imagePath": annotation.image.name,
            "imageData": None,
            "imageHeight": annotation.height,
            "imageWidth": annotation.width,
        }
        path = self.directory / annotation.image.with_suffix(".json")
        transaction.write(path, json.dumps(document).encode())

    def stage_index(self, transaction: Transaction, annotations: Sequence[PreAnnotation]) -> None:
        if self.manifest.is_replaceable(path := self.directory / self.index_file_name):
            # Readers put uncovered pixels in the class `background`, so a synonym gets that name.
            outlined_classes = _get_outlined_classes(self.class_names)
            names = [
                name
                if label in outlined_classes or normalize_class_name(name) == BACKGROUND
                else BACKGROUND
                for label, name in enumerate(self.class_names)
            ]
            transaction.write(path, "".join(f"{name}\n" for name in names).encode())


class Yolo(AnnotationFormat):
    """Writes `labels/x.txt` for `images/x.jpg`, and the names in `data.yaml`."""

    index_file_name = "data.yaml"
    image_subdirectory = "images"
    fill_rule = FillRule(
        lambda name, points: PillowShape(name, "polygon", points, trace_edges=True),
        includes_border=True,
    )

    def __init__(
        self, manifest: OutputManifest, directory: Path, class_names: Sequence[str]
    ) -> None:
        super().__init__(manifest, directory, class_names)
        self.outlined_classes = _get_outlined_classes(class_names)
        self.class_ids = {label: class_id for class_id, label in enumerate(self.outlined_classes)}
        if (path := directory / self.index_file_name).exists():
            try:
                stored_names = yaml.safe_load(read_text(path))["names"]
                is_compatible = all(
                    stored_names[class_id] == self.outlined_classes[label]
                    for label, class_id in self.class_ids.items()
                )
            except (yaml.YAMLError, LookupError, TypeError):
                is_compatible = False
            check_argument(
                is_compatible,
                f"{path} has different class IDs from this run. Choose another --output_dir.",
            )

    def normalize_image_name(self, name: Path) -> Path:
        # Readers disagree on whether `Images` counts as `images` when they locate a label file.
        return Path(*("images" if part.lower() == "images" else part for part in name.parts))

    def is_edited(self, image: Path) -> bool:
        return not self.manifest.is_replaceable(self._get_label_path(image))

    def stage_annotation(self, transaction: Transaction, annotation: PreAnnotation) -> None:
        lines = []
        for label, points in annotation.outlines:
            coordinates = (points / (annotation.width, annotation.height)).ravel()
            lines.append(f"{self.class_ids[label]} {' '.join(f'{x:.6f}' for x in coordinates)}\n")
        transaction.write(self._get_label_path(annotation.image), "".join(lines).encode())
        # Earlier versions replaced the first `images` of the path.
        misplaced_path = self.directory / "labels" / annotation.image.with_suffix(".txt")
        if self.manifest.is_unchanged(misplaced_path):
            transaction.remove(misplaced_path)

    def stage_index(self, transaction: Transaction, annotations: Sequence[PreAnnotation]) -> None:
        if not (path := self.directory / self.index_file_name).exists():
            # Ultralytics requires both splits. If they are equal, rlseg holds out some images.
            settings = {
                "train": "images",
                "val": "images",
                "names": dict(enumerate(self.outlined_classes.values())),
            }
            transaction.write(path, yaml.safe_dump(settings, allow_unicode=True, encoding="utf-8"))

    def _get_label_path(self, image: Path) -> Path:
        """Replaces the last `images` of the copy's path with `labels`, as Ultralytics does."""
        parts = [self.image_subdirectory, *image.with_suffix(".txt").parts]
        parts[-1 - parts[::-1].index("images")] = "labels"
        return self.directory.joinpath(*parts)


class Coco(AnnotationFormat):
    """Writes one JSON file beside the images. Once that is edited, new images go in another."""

    index_file_name = "_annotations.coco.json"
    image_subdirectory = "."
    fill_rule = FillRule(
        lambda name, points: Polygons(name, [points.ravel()]), includes_border=False
    )

    def __init__(self, manifest: OutputManifest, directory: Path, names: Sequence[str]) -> None:
        super().__init__(manifest, directory, names)
        _, self._edited_images = self._inspect_directory()

    def is_edited(self, image: Path) -> bool:
        return image.as_posix() in self._edited_images

    def stage_annotation(self, transaction: Transaction, annotation: PreAnnotation) -> None:
        """Stages nothing: the index holds all annotations."""

    def _inspect_directory(self) -> tuple[Path, set[str]]:
        """Returns the JSON file to update, and the images that the other JSON files list."""
        path = find_summary_path(self.manifest, self.directory / "_annotations", ".coco.json")
        other_paths = set(self.directory.glob("*.coco.json")) - {path}
        return path, {image for other_path in other_paths for image in _read_coco(other_path)}

    def _create_entry(self, annotation: PreAnnotation) -> _CocoEntry:
        objects = [
            {
                "category_id": self.class_names[label],  # numbered once all the names are known
                "segmentation": [points.ravel().tolist()],
                "area": polygon_area(points),
                "bbox": [*points.min(0).tolist(), *(points.max(0) - points.min(0)).tolist()],
                "iscrowd": 0,
            }
            for label, points in annotation.outlines
        ]
        size = {"width": annotation.width, "height": annotation.height}
        return {"file_name": annotation.image.as_posix(), **size}, objects

    def stage_index(self, transaction: Transaction, annotations: Sequence[PreAnnotation]) -> None:
        path, edited_images = self._inspect_directory()
        entries = _read_coco(path) if path.exists() else {}
        for annotation in annotations:
            if annotation.image.as_posix() not in edited_images:
                entries[annotation.image.as_posix()] = self._create_entry(annotation)
        category_ids = {
            name: number
            for number, name in enumerate(_get_outlined_classes(self.class_names).values(), 1)
        }
        images = []
        records: list[dict[str, Any]] = []
        for number, (_, (image, objects)) in enumerate(sorted(entries.items()), 1):
            images.append(image | {"id": number})
            for item in objects:
                category_id = category_ids.setdefault(item["category_id"], len(category_ids) + 1)
                records.append(
                    item | {"id": len(records) + 1, "image_id": number, "category_id": category_id}
                )
        document = {
            "info": {"description": "Pre-annotations predicted by a model"},
            "licenses": [],
            "categories": [{"id": number, "name": name} for name, number in category_ids.items()],
            "images": images,
            "annotations": records,
        }
        if images:
            transaction.write(path, json.dumps(document).encode())


FORMATS: dict[str, type[AnnotationFormat]] = {"labelme": Labelme, "coco": Coco, "yolo": Yolo}


def _get_outlined_classes(class_names: Sequence[str]) -> dict[int, str]:
    """Returns the names of the classes that get outlines, by index: all but the background."""
    background_index = find_background_index(class_names)
    return {label: name for label, name in enumerate(class_names) if label != background_index}


def _read_coco(path: Path) -> dict[str, _CocoEntry]:
    """Returns each image and its objects by file name, with category IDs replaced by names."""
    try:
        document = json.loads(read_text(path))
        names = {category["id"]: category["name"] for category in document["categories"]}
        objects: dict[int, list[dict[str, Any]]] = {image["id"]: [] for image in document["images"]}
        for item in document["annotations"]:
            objects[item["image_id"]].append(item | {"category_id": names[item["category_id"]]})
        return {image["file_name"]: (image, objects[image["id"]]) for image in document["images"]}
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is not valid COCO JSON ({error!r}). Choose another --output_dir."
        ) from None
