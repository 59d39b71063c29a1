"""Reads Labelme: a JSON file for each image, with the shapes in drawing order."""

import base64
import io
import math
from dataclasses import dataclass, replace
from pathlib import Path

import gin
import msgspec
import numpy as np
from PIL import Image

from rlseg.data.labels.rasterization import BACKGROUND, UNLABELLED, normalize_class_name
from rlseg.data.labels.regions import MaskValue, PillowShape
from rlseg.data.pairs import Drawing, Pair, Patch, Region, Size
from rlseg.data.sources.annotations import Annotated, check_has_outlines, collect
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult
from rlseg.utils.documents import read_document, read_json
from rlseg.utils.errors import UserError, check_argument

# The values of Labelme's own converter.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_UNLABELLED_VALUE = 255

_MAX_MASK_TO_IMAGE_AREA = 4


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: str | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str = ""
    image_width: int | None = None
    image_height: int | None = None


@dataclass(frozen=True)
class _EmbeddedMask:
    """A region that Labelme stores as a Base64-encoded PNG file, with its corner at `origin`."""

    name: str
    base64_png: str
    origin: tuple[float, float]  # x, y

    def cover(self, size: Size) -> Patch:
        try:
            with Image.open(io.BytesIO(base64.b64decode(self.base64_png)), formats=["PNG"]) as mask:
                if mask.width * mask.height > _MAX_MASK_TO_IMAGE_AREA * size[0] * size[1]:
                    raise ValueError("an embedded mask is larger than the image")
                foreground = np.asarray(mask if mask.mode == "P" else mask.convert("L")) > 0
        except (OSError, SyntaxError, Image.DecompressionBombError):
            raise ValueError("an embedded mask is corrupt") from None
        return Patch(int(self.origin[1]), int(self.origin[0]), foreground)


@gin.configurable
@dataclass(frozen=True)
class Labelme:
    """Reads `x.json` for `x.jpg`. An image without such a file is unlabelled, and is skipped."""

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        sibling_images = {image.with_suffix(".json"): image for image in listing.image_files}
        annotated = []
        shape_types = []
        other_json_files = []
        for path in listing.label_files(".json"):
            text = read_document(path)
            if '"shapes"' not in text and '"imagePath"' not in text:
                other_json_files.append(path)
                continue
            document = read_json(path, _Document, text)
            drawing = _parse_drawing(path, document)
            image = listing.locate_image(document.image_path, path)
            if image is None or image.stem != path.stem:
                # Renaming both files leaves the old name in imagePath.
                image = sibling_images.get(path) or listing.locate_image(path.name, path)
            annotated.append(Annotated(path, image or document.image_path, drawing))
            shape_types += [shape.shape_type for shape in document.shapes]
        if not annotated:
            return None
        box_count = shape_types.count("rectangle")
        check_has_outlines(annotated[0].document.parent, box_count, len(shape_types) - box_count)
        result = collect("Labelme JSON", listing, annotated)
        result.has_typed_names = True
        for path in other_json_files:
            if path in sibling_images:
                result.add_problem(None, f"{path} has no shapes. Relabel its image, or delete it.")
        return result


def apply_label_names(result: DiscoveryResult) -> DiscoveryResult:
    """Maps each mask's values through the label_names.txt in its directory, if any mask has one."""
    directories = [pair.mask.parent for pair in result.pairs if not pair.drawing]
    paths = {directory: directory / "label_names.txt" for directory in directories}
    names_by_directory = {
        directory: _read_label_names(path) for directory, path in paths.items() if path.is_file()
    }
    if not names_by_directory:
        return result
    for directory, path in paths.items():
        check_argument(
            directory in names_by_directory,
            f"{path} is missing, so the values of its mask have no names.",
        )
        check_argument(
            all(names_by_directory[directory]),
            f"{path} has an empty line. Each line must name one value.",
        )

    def attach_drawing(pair: Pair) -> Pair:
        names = names_by_directory[pair.mask.parent]
        name_by_value = {_UNLABELLED_VALUE: UNLABELLED} | dict(enumerate(names))
        regions = [
            MaskValue(name, pair.mask, value, len(names)) for value, name in name_by_value.items()
        ]
        return replace(pair, drawing=Drawing(regions, in_order=True, masks=[pair.mask]))

    splits = {split: list(map(attach_drawing, pairs)) for split, pairs in result.splits.items()}
    description = f"{result.description}, label_names.txt"
    return replace(result, description=description, splits=splits, has_typed_names=True)


def _read_label_names(path: Path) -> list[str]:
    return [
        BACKGROUND if normalize_class_name(line) == BACKGROUND else line.strip()
        for line in read_document(path).rstrip().split("\n")
    ]


def _parse_drawing(path: Path, document: _Document) -> Drawing:
    width = document.image_width
    height = document.image_height
    regions = [_parse_region(path, shape) for shape in document.shapes]
    return Drawing(regions, (width, height) if width and height else None, in_order=True)


def _parse_region(path: Path, shape: _Shape) -> Region:
    name = str(shape.label)
    check_argument(name.strip(), f"{path} has a shape without a label.")
    points = shape.points
    coordinates = [coordinate for point in points for coordinate in point]
    match shape.shape_type, len(points):
        case (None | "polygon" | "oriented_rectangle" | "rotation", count) if count >= 2:
            return PillowShape(name, "polygon", coordinates)
        case "rectangle", 2 | 4:
            return PillowShape(name, "rectangle", np.append(np.min(points, 0), np.max(points, 0)))
        case ("circle", 2) | ("point", 1):
            x, y = points[0]
            radius = math.dist(*points) if len(points) == 2 else _POINT_RADIUS
            return PillowShape(name, "ellipse", [x - radius, y - radius, x + radius, y + radius])
        case ("line" | "linestrip", count) if count >= 2:
            return PillowShape(name, "line", coordinates, _LINE_WIDTH)
        case "mask", 2 if shape.mask:
            return _EmbeddedMask(name, shape.mask, points[0])
    raise UserError(
        f"{path} has a {shape.shape_type or 'polygon'} of {len(points)} points for {name}, which "
        "covers no pixels. Delete that shape."
    )
