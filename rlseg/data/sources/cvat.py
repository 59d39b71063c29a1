"""Reads 'CVAT for images': one XML file of polygons, ellipses, boxes and masks, with z-orders."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import gin
import numpy as np

from rlseg.data.labels.regions import Polygons, RunLengths
from rlseg.data.pairs import Drawing, Region
from rlseg.data.sources.annotations import Annotated, check_has_outlines, collect
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult, PairingError
from rlseg.utils.documents import read_xml
from rlseg.utils.errors import UserError, check_argument

_AREA_TAGS = ("polygon", "ellipse", "mask", "box")
_NON_AREA_TAGS = ("polyline", "points", "cuboid", "skeleton", "tag")
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 360, endpoint=False)
_HEADER_BYTES = 4096


@gin.configurable
@dataclass(frozen=True)
class Cvat:
    """Reads annotations.xml. An image without shapes is all background."""

    def find(self, listing: DirectoryListing) -> DiscoveryResult | None:
        roots = {path: read_xml(path) for path in listing.label_files(".xml") if _is_cvat(path)}
        if not roots:
            return None
        annotated = []
        class_names = []
        for path, root in roots.items():
            check_argument(
                root.find("track") is None and root.find("image") is not None,
                f"{path} lists no images. Export the task as 'CVAT for images', not for video.",
            )
            annotated += [_parse_image(listing, path, image) for image in root.findall("image")]
            for label in root.findall("meta//labels/label"):
                name = label.findtext("name")
                if name and label.findtext("type") not in _NON_AREA_TAGS:
                    class_names.append(name)
        shapes = [shape for root in roots.values() for shape in root.findall("image/*")]
        tag_counts = Counter(shape.tag for shape in shapes)
        outline_count = sum(tag_counts[tag] for tag in _AREA_TAGS) - tag_counts["box"]
        check_has_outlines(next(iter(roots)), tag_counts["box"], outline_count)
        if tag_counts["polyline"] and listing.verify:
            _check_polylines(listing, list(roots), shapes, outline_count)
        result = collect("CVAT XML", listing, annotated, class_names)
        skipped = [f"{count:,} {tag}" for tag, count in tag_counts.items() if tag not in _AREA_TAGS]
        if skipped:
            result.notes.append(f"Shapes without an area are skipped: {', '.join(skipped)}.")
        return result


def _is_cvat(path: Path) -> bool:
    """Reads only the header, since Pascal VOC has an `<annotation>` file for every image."""
    with path.open("rb") as file:
        return b"<annotations" in file.read(_HEADER_BYTES).replace(b"\0", b"")


def _check_polylines(
    listing: DirectoryListing, paths: list[Path], shapes: list[Element], outline_count: int
) -> None:
    """Raises if skipping polylines would lose most labels, or turn a class into background."""
    labels = [shape.get("label", "") for shape in shapes if shape.tag == "polyline"]
    area_labels = {shape.get("label") for shape in shapes if shape.tag in _AREA_TAGS}
    is_minor = len(labels) < outline_count and area_labels.isdisjoint(labels)
    if outline_count and (is_minor or listing.masks is not None):
        return
    raise PairingError(
        f"{paths[0]} has {len(labels):,} polylines ({', '.join(sorted(set(labels)))}), which have "
        "no width and cannot be read. Draw them as polygons or masks. If the file has other "
        "outlines too, selecting it with --masks skips the polylines.",
        [(listing.image_files, paths)] if outline_count else [],
    )


def _parse_image(listing: DirectoryListing, path: Path, image: Element) -> Annotated:
    try:
        shapes = [shape for shape in image if shape.tag in _AREA_TAGS]
        shapes.sort(key=lambda shape: int(shape.get("z_order", 0)))
        size = int(image.attrib["width"]), int(image.attrib["height"])
        drawing = Drawing(list(map(_parse_region, shapes)), size, in_order=True)
        name = image.attrib["name"]
        subset = image.get("subset", "")
        # A project's names are unique only within a subset, which has its own directory.
        image_path = listing.locate_image(f"{subset}/{name}", path) if subset else None
        if image_path and subset.lower() in map(str.lower, listing.get_parts(image_path)):
            return Annotated(path, image_path, drawing, subset)
        return Annotated(path, name, drawing, subset)
    except (KeyError, ValueError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} has an invalid entry for {image.get('name')} ({cause}).") from None


def _parse_region(shape: Element) -> Region:
    def parse_floats(*keys: str) -> np.ndarray:
        return np.array([shape.attrib[key] for key in keys], float)

    name = shape.attrib["label"]
    if not name.strip():
        raise ValueError("a shape has no label")
    if shape.tag == "mask":
        top, left, height, width = map(int, parse_floats("top", "left", "height", "width"))
        counts = list(map(int, shape.attrib["rle"].split(",")))
        return RunLengths(name, counts, (height, width), row_major=True, top=top, left=left)
    if shape.tag == "polygon":
        return Polygons(name, [np.array(re.split("[,;]", shape.attrib["points"]), float)])
    if shape.tag == "ellipse":
        centre = parse_floats("cx", "cy")
        unit_circle = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
        offsets = unit_circle * parse_floats("rx", "ry")
    else:
        top_left = parse_floats("xtl", "ytl")
        bottom_right = parse_floats("xbr", "ybr")
        centre = (top_left + bottom_right) / 2
        offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (bottom_right - top_left) / 2
    angle = np.radians(float(shape.get("rotation", 0)))
    rotation = np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])
    return Polygons(name, [(centre + offsets @ rotation).ravel()])
