"""The inference path that validation, evaluation and prediction share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from rlseg.configuration.gin_state import use_gin_state
from rlseg.data.resize_config import ResizeConfig
from rlseg.inference.prediction import AxisSpan, Prediction, Tile
from rlseg.inference.sampling import (
    MAX_BAND_ELEMENTS,
    LogitDeltas,
    collect_logit_deltas,
    compute_grid_positions,
    get_sampling_grid_size,
    resize_images,
)
from rlseg.model import Model
from rlseg.nn.shapes import Size
from rlseg.parts import Mode
from rlseg.rl.rollout import Rollout
from rlseg.utils.errors import check_argument, check_integer

WindowFeatures = list[Sequence[tf.Tensor]]  # the encoder's output for each window of one image
_WINDOW_SPEC = tf.TensorSpec([1, None, None, 3])
_SIZE_SPEC = tf.TensorSpec([], tf.int32)
_resize_band = tf.function(
    resize_images,
    [
        tf.TensorSpec([1, None, None, 3], tf.uint8),
        _SIZE_SPEC,
        _SIZE_SPEC,
        tf.TensorSpec([None], tf.int32),
    ],
    autograph=False,
)


@gin.configurable("Protocol")
@dataclass(frozen=True)
class InferenceConfig:
    """Configures resizing, sliding windows and test-time augmentation. Its gin name is `Protocol`.

    Attributes:
        steps: The number of rollout steps.
        fit: How an image is resized to the network's input size.
        window: The size of a sliding window in backbone pixels, or None for the full image.
        overlap: The fraction by which adjacent windows overlap, from 0 to 0.9.
        scales: The scales whose predictions are averaged, relative to the size from `fit`.
        mirror: Whether to also predict the horizontally flipped image. None enables it if
            training flips its crops.
        most_pixels: The maximum pixel count of one network input. A larger image is split into
            windows even if `window` is None, to bound memory.
        boundary_width: The width of boundary IoU's band, as a fraction of the image diagonal.
        trained_steps: The rollout length in training. If it is 0, `steps` becomes 0, so that
            untrained heads do not run.
        round_sizes: Whether to stretch each dimension by up to 3%, so that images share a few
            shapes, since cuDNN autotunes its kernels for every new shape. None lets training decide.
    """

    steps: int = 2
    fit: ResizeConfig = field(default_factory=ResizeConfig)
    window: int | None = None
    overlap: float = 1 / 3
    scales: Sequence[float] = (1.0,)
    mirror: bool | None = False
    most_pixels: int = 2048 * 1024
    boundary_width: float = 0.02
    trained_steps: int | None = None
    round_sizes: bool | None = False

    def __post_init__(self) -> None:
        check_integer("EVAL_ROLLOUT_STEPS", self.steps, 0)
        if self.trained_steps == 0:
            object.__setattr__(self, "steps", 0)
        if self.window is not None:
            check_integer("Protocol.window", self.window, 16)
        check_argument(
            0 <= self.overlap <= 0.9, f"Protocol.overlap must be from 0 to 0.9, not {self.overlap}."
        )
        check_argument(
            isinstance(self.scales, Sequence)
            and self.scales
            and all(0 < scale <= 4 for scale in self.scales),
            "Protocol.scales must list numbers above 0 and up to 4, such as (0.75, 1.0, 1.25), "
            f"not {self.scales!r}.",
        )

    def compute_input_size(self, height: Size, width: Size, scale: float = 1.0) -> list[tf.Tensor]:
        """Returns the height and width of the network's input for an image, as int32 scalars."""
        size = [tf.cast(length, tf.float32) for length in (height, width)]
        downsample_factor = self.fit.downsample_factor
        factor = self.fit.compute_scale(size[0], size[1], tf.minimum) * (scale / downsample_factor)
        backbone_size = [tf.maximum(tf.cast(length * factor + 0.5, tf.int32), 1) for length in size]
        if self.round_sizes:
            backbone_size = [_round_size(length) for length in backbone_size]
        return [length * downsample_factor for length in backbone_size]

    def generate_windows(self, height: int, width: int) -> Iterator[tuple[slice, ...]]:
        """Returns the (rows, columns) slices of the windows that cover a resized image."""
        factor = self.fit.downsample_factor
        height //= factor
        width //= factor
        if self.window:
            window = self.window
        elif height * width > self.most_pixels:
            window = math.isqrt(self.most_pixels)
        else:
            window = max(height, width)
        stride = round(window * (1 - self.overlap))

        def split_axis(length: int) -> list[slice]:
            last_start = max(length - window, 0)
            starts = [*range(0, last_start, stride), last_start]
            return [slice(start * factor, min(start + window, length) * factor) for start in starts]

        return itertools.product(split_axis(height), split_axis(width))


class Predictor:
    """Predicts images of any size with a single trace of the network."""

    def __init__(
        self, model: Model, inference_config: InferenceConfig, device: str | None = None
    ) -> None:
        self.model = model
        self.inference_config = inference_config
        self.device = device
        self.step_count = inference_config.steps
        self._encoder: Callable[[tf.Tensor], Sequence[tf.Tensor]] | None = None
        self.network = tf.function(lambda x: self._run_network(x), [_WINDOW_SPEC], autograph=False)
        # Eager overhead is significant for a small model, and most datasets have few sizes.
        self._get_input_size = functools.lru_cache(256)(self._compute_input_size)
        self._get_span = functools.lru_cache(256)(self._compute_span)

    def trace_network(self, trace: Callable[..., Any]) -> None:
        """Traces the network with `trace(function, *input_specs)`.

        A frozen encoder is traced separately, so that its features can be cached.
        """
        feature_specs = []
        if self.model.has_frozen_encoder:
            encoder = trace(self.model.encode, _WINDOW_SPEC)
            self._encoder = encoder
            feature_specs = list(map(tf.TensorSpec.from_tensor, encoder.structured_outputs))
        self.network = trace(self._run_network, _WINDOW_SPEC, *feature_specs)

    def __call__(
        self,
        image: np.ndarray,
        every_step: bool = False,
        window_features: WindowFeatures | None = None,
    ) -> Prediction:
        """Predicts one image.

        Args:
            image: uint8 [height, width, 3].
            every_step: Whether to keep the logits of all rollout steps, or only the last.
            window_features: A cache for this image, initially empty. Requires `trace_network`.
        """
        height, width, _ = image.shape
        tiles: list[Tile] = []
        with tf.device(self.device):
            for scale in self.inference_config.scales:
                view = self.resize_image(image, scale)
                for mirrored in (False, True) if self.inference_config.mirror else (False,):
                    inputs = tf.reverse(view, [2]) if mirrored else view
                    size = view.shape[1:3]
                    for rows, columns in self.inference_config.generate_windows(*size):
                        window = inputs[:, rows, columns]
                        features = self._encode_window(window, window_features, len(tiles))
                        logits, actions, deltas = self.network(window, *features)
                        grid_size = get_sampling_grid_size(logits, deltas)
                        row_span = self._get_span(
                            height, size[0], rows.start, rows.stop, grid_size[0]
                        )
                        column_span = self._get_span(
                            width, size[1], columns.start, columns.stop, grid_size[1]
                        )
                        if mirrored:
                            column_span = _mirror_span(column_span, width)
                        tile = Tile(logits, deltas, actions.numpy(), row_span, column_span)
                        tiles.append(tile if every_step else tile.keep_last_step())
        return Prediction(tiles, height, width)

    def resize_image(self, image: np.ndarray, scale: float = 1.0) -> tf.Tensor:
        """Returns the network's input for a uint8 image, as float32 [1, height, width, 3]."""
        size = self._get_input_size(*image.shape[:2], scale)
        source = tf.constant(image[None])
        if size == image.shape[:2]:
            return tf.cast(source, tf.float32)
        # Resizing in bands avoids a float32 copy of a large source image.
        band_count = min(image.size // MAX_BAND_ELEMENTS + 1, size[0])
        bands = np.array_split(np.arange(size[0], dtype=np.int32), band_count)
        return tf.concat([_resize_band(source, *size, rows) for rows in bands], 1)

    def _encode_window(
        self, window: tf.Tensor, cache: WindowFeatures | None, index: int
    ) -> Sequence[tf.Tensor]:
        if self._encoder is None:
            return ()
        if cache is None:
            return self._encoder(window)
        if index == len(cache):
            cache.append(self._encoder(window))
        return cache[index]

    def _run_network(
        self, image: tf.Tensor, *encoder_features: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, LogitDeltas | None]:
        with use_gin_state(self.model.gin_state):
            rollout = Rollout(self.model, Mode.INFERENCE)
            context = rollout.compute_context(
                image, features=rollout.compute_features(image, encoder_features)
            )
            transitions = rollout.run_steps(context, self.inference_config.steps)
        cell_counts = [self.model.geometry.cells(tf.shape(image)[axis]) for axis in (1, 2)]
        step_actions = [transition.actions for transition in transitions]
        actions = tf.concat([tf.zeros([0, *cell_counts], tf.int32), *step_actions], 0)
        deltas = collect_logit_deltas(transitions)
        step_logits = [] if deltas else [transition.state.logits for transition in transitions]
        return tf.concat([context.logits, *step_logits], 0), actions, deltas

    def _compute_input_size(self, height: int, width: int, scale: float) -> tuple[int, ...]:
        return tuple(map(int, self.inference_config.compute_input_size(height, width, scale)))

    def _compute_span(
        self, image_length: int, resized_length: int, start: int, stop: int, logit_count: int
    ) -> AxisSpan:
        """Maps the window `start:stop` on one axis of the resized image to the original pixels."""
        geometry = self.model.geometry
        window_length = stop - start
        pixels = slice(*(round(edge * image_length / resized_length) for edge in (start, stop)))

        def compute_positions(grid_length: int) -> np.ndarray:
            return compute_grid_positions(
                geometry, image_length, resized_length, start, window_length, grid_length
            ).numpy()[pixels]

        logit_positions = compute_positions(logit_count)
        cell_positions = compute_positions(geometry.cells(window_length))
        return AxisSpan(pixels, logit_positions, (cell_positions + 0.5).astype(np.intp))


def _mirror_span(span: AxisSpan, width: int) -> AxisSpan:
    pixels = slice(width - span.pixels.stop, width - span.pixels.start)
    return AxisSpan(pixels, span.logit_positions[::-1], span.cell_indices[::-1])


def _round_size(length: tf.Tensor) -> tf.Tensor:
    """Rounds `length` to one of 16 values in each octave."""
    steps = 2 ** np.arange(12, dtype=np.int32)
    step = tf.reduce_max(tf.where(16 * steps <= length, steps, 1))
    return (length + step // 2) // step * step
