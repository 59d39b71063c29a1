"""Reads COCO JSON: polygons and run lengths, as Roboflow, CVAT and Label Studio export them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import gin
import msgspec
import numpy as np

from rlseg.data.labels.rasterization import BOX
from rlseg.data.labels.regions import Polygons, RunLengths
from rlseg.data.pairs import Drawing, Region
from rlseg.data.sources.annotations import Annotated, check_has_outlines, collect
from rlseg.data.sources.label_source import (
    DirectoryListing,
    DiscoveryResult,
    UnsupportedLabelsError,
)
from rlseg.data.sources.path_tokens import find_first_split
from rlseg.utils.documents import read_document, read_json
from rlseg.utils.errors import UserError, check_argument

Id = int | str


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: object = None


class _Rle(msgspec.Struct):
    counts: list[int] | str
    size: tuple[int, int]


_Segmentation = list[list[float] | float] | _Rle | None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    # Lists of numbers take four times the memory of their JSON, so they are parsed one at a time.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    bbox: list[float] | None = None
    segments_info: msgspec.Raw = msgspec.Raw()


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = msgspec.field(default_factory=list)
    categories: list[_Category] = msgspec.field(default_factory=list)


@gin.configurable
@dataclass(frozen=True)
class Coco:
    """Reads every COCO file in the data directory. An image without annotations is background."""

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        documents = _read_documents(listing)
        if not documents:
            return None
        for path, document in documents.items():
            if listing.verify and len(document.annotations[0].segments_info):
                raise UnsupportedLabelsError(
                    f"{path} is COCO panoptic JSON, which is not supported: its PNG files contain "
                    "segment ids, not classes. Export COCO instances or class masks."
                )
        annotated = []
        for path, document in documents.items():
            annotated += _parse_document(path, document)
        region_names = [region.name for entry in annotated for region in entry.drawing.regions]
        box_count = region_names.count(BOX)
        paths = list(documents)
        check_has_outlines(paths[0], box_count, len(region_names) - box_count)
        description = f"COCO JSON ({', '.join(map(listing.format_path, paths[:3]))})"
        class_names = _list_class_names(list(documents.values()), set(region_names))
        return collect(description, listing, annotated, class_names)


def _read_documents(listing: DirectoryListing) -> dict[Path, _Document]:
    paths = listing.label_files(".json")
    # The official download has other tasks' files next to instances_*.json.
    paths = [path for path in paths if path.name.startswith("instances")] or paths
    documents = {path: document for path in paths if (document := _read_if_coco(path))}
    split_documents = {
        path: document
        for path, document in documents.items()
        if find_first_split(listing.get_parts(path))
    }
    # A file with all images often remains next to the per-split files that were made from it.
    if _get_image_names(documents) == _get_image_names(split_documents):
        return split_documents
    return documents


def _read_if_coco(path: Path) -> _Document | None:
    """Returns `None` if the file is not COCO JSON or, like a test image list, has no annotations."""
    text = read_document(path)
    key_count = sum(f'"{key}"' in text for key in _Document.__struct_fields__)
    if key_count < 2 and not path.name.lower().endswith(".coco.json"):
        return None
    document = read_json(path, _Document, text)
    return document if document.annotations else None


def _get_image_names(documents: dict[Path, _Document]) -> set[str]:
    return {image.file_name for document in documents.values() for image in document.images}


def _parse_document(path: Path, document: _Document) -> list[Annotated]:
    class_names = {str(category.id): str(category.name) for category in document.categories}
    images = {str(image.id): image for image in document.images}
    check_argument(len(images) == len(document.images), f"{path} has duplicate image ids.")
    for category in document.categories:
        name = str(category.name)
        check_argument(
            class_names[str(category.id)] == name and name.strip(),
            f"{path} has a duplicate id or an empty name in category {category.id}.",
        )
    regions = defaultdict(list)
    for annotation in document.annotations:
        image_id = str(annotation.image_id)
        category_id = str(annotation.category_id)
        if image_id not in images or category_id not in class_names:
            raise UserError(
                f"{path} has an annotation with category_id {category_id} and image_id {image_id}, "
                "but does not define both ids. Export it again."
            )
        regions[image_id].append(_parse_region(path, annotation, class_names[category_id]))
    annotated = []
    for image_id, image in images.items():
        size = (image.width, image.height) if image.width and image.height else None
        annotated.append(Annotated(path, image.file_name, Drawing(regions[image_id], size)))
    return annotated


def _parse_region(path: Path, annotation: _Annotation, class_name: str) -> Region:
    segmentation = read_json(path, _Segmentation, annotation.segmentation)
    if isinstance(segmentation, _Rle):
        return RunLengths(class_name, segmentation.counts, segmentation.size)
    if segmentation and all(isinstance(item, float) for item in segmentation):
        segmentation = [segmentation]  # some tools omit the outer list
    if segmentation and any(segmentation):
        return Polygons(class_name, [np.array(polygon, ndmin=1) for polygon in segmentation])
    box = annotation.bbox or []
    check_argument(len(box) == 4, f"{path} has an annotation without a segmentation or a bbox.")
    x, y, width, height = box
    return Polygons(BOX, [[x, y, x + width, y, x + width, y + height, x, y + height]])


def _list_class_names(documents: list[_Document], used_names: set[str]) -> list[str]:
    """Returns the category names, without the unused root category that Roboflow adds."""
    categories = [category for document in documents for category in document.categories]
    parent_names = {
        str(category.supercategory)
        for category in categories
        if category.supercategory != category.name
    }
    unused_parents = parent_names - used_names
    return [str(category.name) for category in categories if category.name not in unused_parents]
