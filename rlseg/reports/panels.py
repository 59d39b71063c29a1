"""Draws a report's example images, in the dataset's colours if it declares any."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from skimage.segmentation import find_boundaries

from rlseg.data.labels.classes import Classes, get_default_colour
from rlseg.evaluation.gallery import Example
from rlseg.visualization.drawing import draw_overlay

# For data that declares no colours, since the defaults are dark. The first seven are Okabe and Ito's.
_FALLBACK_COLOURS = (
    *("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7", "#00ffff"),
    *("#7f00ff", "#7fff00", "#ff00bf", "#804000", "#ffd0b0", "#ff0000", "#b0ffd0", "#808000"),
)
_OVERFLOW_COLOUR = "#909090"
_TRANSPARENT_COLOUR = "#000000"
_IGNORED_COLOURS = ("#ffffff", "#ff00ff", "#c0c0c0")  # the first that no class has is used
_ERROR_COLOURS = {
    "false negative": "#0050ff",
    "false positive": "#ff8c00",
    "wrong class": "#e0008a",
}
Legend = list[tuple[str, str]]


class Panels(NamedTuple):
    """A row of (title, JPEG) images, with legends of (name, colour) entries."""

    images: list[tuple[str, bytes]]
    legend: Legend
    error_legend: Legend
    is_portrait: bool


def draw_comparison(example: Example, classes: Classes) -> Panels:
    """Draws the image, its labels, the prediction, and the error map."""
    predicted = example.labels_by_step[-1]
    palette, legend = _build_palette(classes, [example.labels, predicted])
    errors, error_legend = _draw_error_map(example, classes.background_index)
    images = {
        "Image": example.image,
        "Labels": _draw_outlined_overlay(example.image, example.labels, palette),
        "Prediction": _draw_outlined_overlay(example.image, predicted, palette),
        "Errors": errors,
    }
    return Panels(_encode_jpegs(images), legend, error_legend, len(predicted) > predicted.shape[1])


def draw_rollout(example: Example, classes: Classes) -> Panels:
    """Draws the base prediction, the cells that the policy selected, and the final prediction."""
    base_labels, final_labels = example.labels_by_step[[0, -1]]
    palette, legend = _build_palette(classes, [base_labels, final_labels])
    selected_mask = example.uncertain[..., None].any(0)
    images = {
        "Base prediction": _draw_outlined_overlay(example.image, base_labels, palette),
        "Marked uncertain": np.where(selected_mask, example.image, _fade_image(example.image)),
        "After the rollout": _draw_outlined_overlay(example.image, final_labels, palette),
    }
    return Panels(_encode_jpegs(images), legend, [], len(final_labels) > final_labels.shape[1])


def _build_palette(classes: Classes, label_maps: list[np.ndarray]) -> tuple[np.ndarray, Legend]:
    """Returns uint8 RGB [classes + 2, 3], and the legend of the classes in `label_maps`."""
    pixel_counts = np.bincount(
        np.concatenate([labels[labels >= 0] for labels in label_maps]), minlength=len(classes)
    )
    background_index = classes.background_index
    # Runs of formats 1 and 2 did not record `has_declared_colours`.
    default_colours = list(map(get_default_colour, range(len(classes))))
    if classes.has_declared_colours or classes.colours != default_colours:
        colours = [f"#{colour:06x}" for colour in classes.colours]
    else:
        colours = _assign_colours(pixel_counts, background_index)
    legend = [
        (classes.names[index], colours[index])
        for index in np.flatnonzero(pixel_counts)
        if index != background_index or colours[index] != _TRANSPARENT_COLOUR
    ]
    ignored_colour = min(_IGNORED_COLOURS, key=colours.count)
    if any((labels < 0).any() for labels in label_maps):
        legend.append(("ignored", ignored_colour))
    # Negative labels, which have no class, index the palette from its end.
    colours += [ignored_colour, ignored_colour]
    return np.array(list(map(ImageColor.getrgb, colours)), np.uint8), legend


def _assign_colours(pixel_counts: np.ndarray, background_index: int | None) -> list[str]:
    """Returns a colour for each class. If there are too few, the largest classes get them."""
    indices = [index for index in range(len(pixel_counts)) if index != background_index]
    colours = [
        _TRANSPARENT_COLOUR if index == background_index else _OVERFLOW_COLOUR
        for index in range(len(pixel_counts))
    ]
    if len(indices) > len(_FALLBACK_COLOURS):
        indices.sort(key=lambda index: -pixel_counts[index])
    for index, colour in zip(indices, _FALLBACK_COLOURS, strict=False):
        colours[index] = colour
    return colours


def _draw_outlined_overlay(
    image: np.ndarray, labels: np.ndarray, palette: np.ndarray
) -> np.ndarray:
    """Draws an overlay with solid outlines, so that small objects stay visible."""
    colours = palette[labels]
    outline = find_boundaries(labels) & colours.any(-1)
    return np.where(outline[..., None], colours, np.asarray(draw_overlay(image, labels, palette)))


def _draw_error_map(example: Example, background_index: int | None) -> tuple[np.ndarray, Legend]:
    labels = example.labels
    predicted = example.labels_by_step[-1]
    errors = (labels != predicted) & (labels >= 0)
    false_negatives = errors & (predicted == background_index)
    false_positives = errors & (labels == background_index)
    masks = false_negatives, false_positives, errors & ~false_negatives & ~false_positives
    image = _fade_image(example.image)
    legend = []
    for (name, colour), mask in zip(_ERROR_COLOURS.items(), masks, strict=True):
        if mask.any():
            image[mask] = ImageColor.getrgb(colour)
            legend.append((name, colour))
    return image, legend


def _fade_image(image: np.ndarray) -> np.ndarray:
    return (170 + image.mean(-1, keepdims=True) / 3).astype(np.uint8).repeat(3, -1)


def _encode_jpegs(images: dict[str, np.ndarray]) -> list[tuple[str, bytes]]:
    buffers = {title: io.BytesIO() for title in images}
    for title, image in images.items():
        Image.fromarray(image).save(buffers[title], "JPEG", quality=80, subsampling=0)
    return [(title, buffer.getvalue()) for title, buffer in buffers.items()]
