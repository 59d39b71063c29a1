"""A prediction, stored at the network's resolution and upsampled to the image's in row bands."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlseg.inference.sampling import (
    LogitDeltas,
    compute_band_height,
    compute_confidence,
    compute_labels,
    sample_bilinear,
)


class AxisSpan(NamedTuple):
    """The pixels that a tile covers along one axis, and their positions in its logits and cells."""

    pixels: slice
    logit_positions: np.ndarray
    cell_indices: np.ndarray


class Tile(NamedTuple):
    """The network's outputs for one window of one view (a scale, mirrored or not)."""

    logits: tf.Tensor  # [rollout steps kept, rows, columns, classes]
    deltas: LogitDeltas | None  # if set, `logits` are the base logits, to which each step adds
    actions: np.ndarray  # [rollout steps, rows, columns]
    rows: AxisSpan
    columns: AxisSpan

    @property
    def step_count(self) -> int:
        return len(self.deltas.patch_indices if self.deltas else self.logits)

    def keep_last_step(self) -> "Tile":
        deltas = self.deltas and self.deltas._replace(patch_indices=self.deltas.patch_indices[-1:])
        return self._replace(logits=tf.gather(self.logits, [len(self.logits) - 1]), deltas=deltas)

    def sample_logits(self, rows: slice) -> tf.Tensor:
        """Returns logits [steps, rows, columns, classes] for `rows` of the tile's pixels."""
        positions = self.rows.logit_positions[rows], self.columns.logit_positions
        if self.deltas:
            return _sample_with_deltas(self.logits, *positions, self.deltas)
        return _sample(self.logits, *positions)


_SAMPLE_SPECS = [tf.TensorSpec([None] * 4), tf.TensorSpec([None]), tf.TensorSpec([None])]
_DELTAS_SPEC = LogitDeltas(tf.TensorSpec([None] * 4), tf.TensorSpec([None] * 3, tf.int32))
_sample = tf.function(sample_bilinear, _SAMPLE_SPECS, autograph=False)
_sample_with_deltas = tf.function(sample_bilinear, [*_SAMPLE_SPECS, _DELTAS_SPEC], autograph=False)


@dataclass(frozen=True)
class Prediction:
    """The network's outputs for one image, averaged over windows, mirror images and scales."""

    tiles: list[Tile]
    height: int
    width: int

    @property
    def labels(self) -> np.ndarray:
        """Class indices, [height, width]."""
        return self.labels_by_step[-1]

    @functools.cached_property
    def labels_by_step(self) -> np.ndarray:
        """Class indices, [steps, height, width], for each rollout step that was kept."""
        dtype = np.uint8 if self._class_count <= 256 else np.uint16
        output = np.empty((self.tiles[0].step_count, self.height, self.width), dtype)
        return self._render(self.tiles, compute_labels, output)

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """float32 [height, width, classes]. Computed on first access, since it can be large."""
        output = np.empty((1, self.height, self.width, self._class_count), np.float32)
        return self._render(self._last_tiles, tf.nn.softmax, output)[0]

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each pixel's label, as float32 [height, width]."""
        output = np.empty((1, self.height, self.width), np.float32)
        return self._render(self._last_tiles, compute_confidence, output)[0]

    @property
    def look_share(self) -> float:
        """The fraction of the image that the policy marked uncertain at any step."""
        return float(self.uncertain.any(0).mean())

    @functools.cached_property
    def uncertain(self) -> np.ndarray:
        """bool [rollout steps, height, width]: the pixels of cells not adopted in the first view."""
        mask = np.zeros((len(self.tiles[0].actions), self.height, self.width), bool)
        for *_, actions, rows, columns in reversed(self.tiles):
            tile_mask = (actions == 0).take(rows.cell_indices, 1).take(columns.cell_indices, 2)
            mask[:, rows.pixels, columns.pixels] = tile_mask
        return mask

    @property
    def _class_count(self) -> int:
        return int(self.tiles[0].logits.shape[-1])

    @property
    def _last_tiles(self) -> list[Tile]:
        return [tile.keep_last_step() for tile in self.tiles]

    def _render(
        self, tiles: list[Tile], transform: Callable[[tf.Tensor], tf.Tensor], output: np.ndarray
    ) -> np.ndarray:
        """Fills `output` [steps, height, ...] with `transform(logits)`, on the logits' device."""
        first_tile = tiles[0]
        max_width = self.width
        if first_tile.deltas:  # these can have a higher resolution than a small image
            max_width = max(max_width, int(first_tile.columns.logit_positions.max()))
        row_ratio = max(max_width // self.width, 1)
        elements_per_row = first_tile.step_count * max_width * self._class_count * row_ratio
        band_height = int(compute_band_height(elements_per_row))
        with tf.device(first_tile.logits.device):
            for top in range(0, self.height, band_height):
                band = slice(top, min(top + band_height, self.height))
                if len(tiles) > 1:
                    logits = self._average_tiles(tiles, band)
                else:
                    logits = first_tile.sample_logits(band)
                output[:, band] = transform(logits).numpy()
        return output

    def _average_tiles(self, tiles: list[Tile], band: slice) -> tf.Tensor:
        """Returns logits whose softmax is the mean of the tiles' probabilities in `band`."""
        probability_sum = 0
        for tile in tiles:
            rows = tile.rows.pixels
            columns = tile.columns.pixels
            start = max(band.start, rows.start)
            stop = min(band.stop, rows.stop)
            if start < stop:
                logits = tile.sample_logits(slice(start - rows.start, stop - rows.start))
                row_padding = [start - band.start, band.stop - stop]
                column_padding = [columns.start, self.width - columns.stop]
                paddings = [[0, 0], row_padding, column_padding, [0, 0]]
                probability_sum += tf.pad(tf.nn.softmax(logits), paddings)
        return tf.math.log(probability_sum)
