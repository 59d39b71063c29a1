"""Steps shared by the label sources that read an annotation tool's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rlseg.data.pairs import Drawing, Pair
from rlseg.data.sources.label_source import DirectoryListing, DiscoveryResult
from rlseg.data.sources.path_tokens import assign_splits, parse_split
from rlseg.utils.errors import check_argument


class Annotated(NamedTuple):
    """The annotations of one image.

    Attributes:
        document: the annotation file.
        image: the image file, or its name as written in `document`.
        drawing: the annotated regions.
        split: the split's name, if `document` declares one.
    """

    document: Path
    image: Path | str
    drawing: Drawing
    split: str = ""


def collect(
    description: str,
    listing: DirectoryListing,
    annotated: Sequence[Annotated],
    class_names: Sequence[str] = (),
) -> DiscoveryResult:
    """Locates each annotated image, and takes its split from the annotations or else the paths.

    Args:
        description: the label format's name, for messages.
        listing: the data directory.
        annotated: one entry for each image.
        class_names: the declared class names, in order.

    Returns:
        The pairs by split, with a problem for each image that is missing or annotated twice.
    """
    result = DiscoveryResult(description, class_names=list(class_names))
    images = [_resolve_image(listing, entry) for entry in annotated]
    path_splits = _infer_splits(listing, [entry.document for entry in annotated], images)
    document_by_image: dict[Path, Path] = {}
    for entry, image, path_split in zip(annotated, images, path_splits, strict=True):
        split = parse_split(entry.split) or path_split
        if image is None:
            if listing.images is None:  # --images may exclude images on purpose
                result.add_problem(
                    split,
                    f"{entry.document} labels {entry.image}, which is missing or matches several "
                    "files. Add it, or select the images with --images.",
                )
        elif image in document_by_image:
            result.add_problem(
                split,
                f"{image} is labelled in {document_by_image[image]} and again in {entry.document}. "
                "Select the annotation files with --masks.",
            )
        else:
            document_by_image[image] = entry.document
            result.add_pair(split, Pair(image, entry.document, drawing=entry.drawing))
    return result


def check_has_outlines(path: Path, box_count: int, outline_count: int) -> None:
    """Raises UserError if the annotations at `path` are all bounding boxes."""
    check_argument(
        outline_count or not box_count,
        f"{path} contains only boxes ({box_count:,}), which do not identify an object's pixels. "
        "Draw polygons or masks, and export them for segmentation.",
    )


def _resolve_image(listing: DirectoryListing, entry: Annotated) -> Path | None:
    if isinstance(entry.image, str):
        return listing.locate_image(entry.image, entry.document)
    return entry.image


def _infer_splits(
    listing: DirectoryListing, documents: list[Path], images: list[Path | None]
) -> list[str | None]:
    """Returns the splits in the documents' paths, unless the images' directories name more."""
    document_parts = []
    for document, image in zip(documents, images, strict=True):
        parts = listing.get_parts(document)
        # A document's file name identifies its split, unless it only repeats the image's stem.
        document_parts.append(parts[:-1] if image and image.stem == document.stem else parts)
    by_document = assign_splits(document_parts)
    by_image = assign_splits([listing.get_parts(image)[:-1] if image else () for image in images])
    return by_image if len(set(by_image)) > len(set(by_document)) else by_document
