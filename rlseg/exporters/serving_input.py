"""Converts an exported model's input, an image's raw values, to the network's 8-bit RGB."""

import numpy as np
import tensorflow as tf

from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.sample_reader import SampleReader


def get_input_spec(reader: SampleReader) -> tf.TensorSpec:
    """Returns a uint8 RGB spec, unless the run's images had other bands or a higher bit depth."""
    pixel_format = reader.pixels
    band_count = 3 if pixel_format == PixelFormat() else None
    dtype = tf.float32 if pixel_format.value_range else tf.uint8
    return tf.TensorSpec([None, None, None, band_count], dtype, name="images")


def convert_to_rgb(reader: SampleReader, images: tf.Tensor) -> tf.Tensor:
    """Returns uint8 [batch, height, width, 3], as `SampleReader.read_image` does without alpha."""
    pixel_format = reader.pixels
    if pixel_format == PixelFormat():
        return images
    last_band = tf.shape(images)[3] - 1
    # A single-band image is greyscale, regardless of the selected bands.
    selected_bands = tf.constant(pixel_format.get_channel_indices(3)) * tf.minimum(last_band, 1)
    channels = selected_bands if pixel_format.bands else tf.minimum(selected_bands, last_band)
    images = tf.gather(tf.cast(images, tf.float32), channels, axis=3)
    if pixel_format.value_range:
        low, high = pixel_format.value_range
        scaled = (images - np.float32(low)) * np.float32(255 / (high - low))
        images = tf.round(tf.minimum(tf.where(scaled > 0, scaled, 0.0), 255.0))  # NaN is black
    return tf.ensure_shape(tf.cast(images, tf.uint8), [None, None, None, 3])


def convert_to_model_input(reader: SampleReader, rgb: np.ndarray) -> np.ndarray:
    """Inverts `convert_to_rgb`: returns a batch of one for `rgb`, uint8 [height, width, 3]."""
    pixel_format = reader.pixels
    channels = pixel_format.get_channel_indices(3)
    bands = np.zeros((1, *rgb.shape[:2], max(*channels, 2) + 1), np.uint8)
    bands[0][..., channels] = rgb
    if pixel_format.value_range is None:
        return bands
    low, high = pixel_format.value_range
    return (low + bands * ((high - low) / 255)).astype(np.float32)
