"""Draws masks, overlays and the steps of a rollout."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from rlseg.data.label_values import IGNORED
from rlseg.data.labels.classes import Classes
from rlseg.data.labels.masks import unpack_colour

if TYPE_CHECKING:  # check_data imports this module without TensorFlow
    from rlseg.inference.prediction import Prediction

_IGNORED_COLOUR = (255, 255, 255)
_BAND_ROWS = 256  # rows drawn at a time, which avoids full-size copies of a large image


def colourise_labels(labels: np.ndarray, classes: Classes) -> Image.Image:
    """Draws each class in its colour, and white where there is no class."""
    palette = np.vstack([classes.palette, np.array([_IGNORED_COLOUR] * 2, np.uint8)])
    return Image.fromarray(palette[labels])


def draw_overlay(
    image: np.ndarray, labels: np.ndarray, palette: np.ndarray, valid_mask: np.ndarray | None = None
) -> Image.Image:
    """Tints each class with its colour, except a black class and pixels outside `valid_mask`."""
    opacity = np.where(palette.any(1), 128, 0).astype(np.uint8)
    rgba_palette = np.column_stack([palette, opacity])
    overlay = Image.fromarray(image)
    for top in range(0, len(labels), _BAND_ROWS):
        rows = slice(top, top + _BAND_ROWS)
        rgba = rgba_palette.take(labels[rows], 0)
        if valid_mask is not None:
            rgba[~valid_mask[rows]] = 0
        band = Image.fromarray(rgba)
        overlay.paste(band, (0, top), band)
    return overlay


def get_nodata_index(classes: Classes) -> int:
    """Returns the value that marks nodata among class indices: 255, or 65535 if 255 is a class."""
    return 255 if len(classes) <= 255 else 65535


def fill_nodata(values: np.ndarray, valid_mask: np.ndarray | None, nodata: float) -> np.ndarray:
    """Returns `values` with `nodata` outside `valid_mask`, in a dtype that holds both."""
    if valid_mask is None:
        return values
    filled = values.astype(np.result_type(values, np.min_scalar_type(nodata)))
    filled[~valid_mask] = nodata
    return filled


def draw_index_mask(
    labels: np.ndarray, classes: Classes, valid_mask: np.ndarray | None = None
) -> Image.Image:
    """Returns class indices as a palette image, or as 16-bit greyscale above 256 classes.

    Pixels outside `valid_mask` get `get_nodata_index(classes)`.
    """
    mask = _make_mask_image(labels, valid_mask, get_nodata_index(classes))
    if mask.mode == "L":
        mask.putpalette(classes.palette.tobytes().ljust(768, b"\0"))
    return mask


def draw_native_mask(
    labels: np.ndarray, classes: Classes, valid_mask: np.ndarray | None = None
) -> Image.Image:
    """Returns a mask with the dataset's original label values or colours.

    Pixels outside `valid_mask` get the largest value of the mask's dtype that no class uses.
    """
    if classes.by_colour:
        codes = np.array([unpack_colour(code) for code in classes.codes], np.uint8)
        # GDAL compares each channel with the nodata value, so no channel should hold it.
        nodata = min(range(255, -1, -1), key=lambda value: (codes == value).sum(1).max())
    else:
        max_code = max(classes.codes) if min(classes.codes) >= 0 else np.inf
        dtype = np.uint8 if max_code < 2**8 else np.uint16 if max_code < 2**16 else np.int32
        codes = np.array(classes.codes, dtype)
        candidates = range(np.iinfo(dtype).max, -1, -1)
        nodata = next((value for value in candidates if value not in classes.codes), 65535)
    return _make_mask_image(codes[labels], valid_mask, nodata)


def draw_uncertainty_mask(
    uncertain: np.ndarray, valid_mask: np.ndarray | None = None
) -> Image.Image:
    """Encodes bool [height, width] as 0 and 255, with 128 outside `valid_mask`."""
    return _make_mask_image(uncertain * np.uint8(255), valid_mask, 128)


def _make_mask_image(values: np.ndarray, valid_mask: np.ndarray | None, nodata: int) -> Image.Image:
    image = Image.fromarray(fill_nodata(values, valid_mask, nodata))
    if valid_mask is not None:
        image.info["nodata"] = nodata
    return image


def draw_rollout(
    image: np.ndarray,
    labels: np.ndarray,
    prediction: "Prediction",
    classes: Classes,
    panel_size: int = 256,
) -> Image.Image:
    """Draws the image, its labels, and each step's prediction with the context adopted from it."""
    # Subsample first, since colourising every pixel of a large image takes seconds.
    subsample = np.s_[:: max(max(labels.shape) // (3 * panel_size), 1)]
    panels = [_draw_panel(Image.fromarray(image[subsample, subsample]), "image", panel_size)]
    panels.append(
        _draw_panel(colourise_labels(labels[subsample, subsample], classes), "labels", panel_size)
    )
    for step, predicted in enumerate(prediction.labels_by_step[:, subsample, subsample]):
        panels.append(
            _draw_panel(colourise_labels(predicted, classes), f"prediction {step}", panel_size)
        )
        if step < len(prediction.uncertain):
            uncertain = prediction.uncertain[step, subsample, subsample]
            context = np.where(uncertain, IGNORED, predicted.astype(np.int16))
            panels.append(
                _draw_panel(colourise_labels(context, classes), f"context {step}", panel_size)
            )
    return draw_contact_sheet(panels, len(panels))


def draw_contact_sheet(
    panels: Sequence[Image.Image], column_count: int, gap: int = 4
) -> Image.Image:
    """Arranges `panels` in a grid, `gap` pixels apart."""
    width, height = (max(panel.size[axis] for panel in panels) + gap for axis in (0, 1))
    row_count = -(-len(panels) // column_count)
    sheet = Image.new("RGB", (column_count * width - gap, row_count * height - gap), "#303030")
    for index, panel in enumerate(panels):
        sheet.paste(panel, (index % column_count * width, index // column_count * height))
    return sheet


def _draw_panel(image: Image.Image, title: str, panel_size: int) -> Image.Image:
    size = [max(round(length * panel_size / max(image.size)), 1) for length in image.size]
    panel = Image.new("RGB", (size[0], size[1] + 20), "#303030")
    panel.paste(image.resize((size[0], size[1]), Image.Resampling.BOX), (0, 20))
    ImageDraw.Draw(panel).text((4, 1), title, "white", font_size=15)
    return panel
