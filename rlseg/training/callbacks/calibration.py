"""Calibrates the policy on whole training images, before its weights are saved or scored."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.inference.concurrency import map_concurrently
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.model import Model
from rlseg.parts import Mode
from rlseg.rl.rollout import Rollout
from rlseg.utils.errors import UserError

_IMAGE_SPEC = tf.TensorSpec([1, None, None, 3], tf.uint8)
_Sample = tuple[tf.Tensor, list[tf.Tensor]]  # an image and its encoding


class Calibrator:
    """Fits `model.calibration` on `pairs`. Frozen features are computed only once."""

    def __init__(
        self,
        model: Model,
        inference_config: InferenceConfig,
        pairs: Sequence[Pair],
        reader: SampleReader,
    ) -> None:
        self.model = model
        self.pairs = pairs
        self.reader = reader
        self._predictor = Predictor(model, inference_config)
        self._encode = tf.function(model.encode, [_IMAGE_SPEC], autograph=False)
        self._calibrated_step: int | None = None

    def calibrate(self, step: int) -> None:
        """Calibrates the weights of `step`, unless that is done or the policy needs none."""
        if self.model.calibration and step != self._calibrated_step and self._samples:
            self.model.calibration.fit_scores(
                list(map_concurrently(self._score_sample, self._samples))
            )
        self._calibrated_step = step

    def _score_sample(self, sample: _Sample) -> dict[str, np.ndarray]:
        image, encoded = sample
        if not self.model.has_frozen_encoder:
            encoded = self._encode(image)
        return tf.nest.map_structure(np.asarray, self._score_function(image, encoded))

    @functools.cached_property
    def _samples(self) -> list[_Sample]:
        return [sample for sample in map_concurrently(self._load_sample, self.pairs) if sample]

    def _load_sample(self, pair: Pair) -> _Sample | None:
        try:
            image = np.asarray(self.reader.read_pair(pair)[0])
        except UserError:  # the training stream reports it, and it must not prevent a checkpoint
            return None
        view = tf.cast(self._predictor.resize_image(image) + 0.5, tf.uint8)
        windows = list(self._predictor.inference_config.generate_windows(*view.shape[1:3]))
        rows, columns = windows[len(windows) // 2]
        window = view[:, rows, columns]
        return window, self._encode(window)

    @functools.cached_property
    def _score_function(self) -> tf.types.experimental.PolymorphicFunction:
        specs = [tf.TensorSpec([1, None, None, x.shape[-1]], x.dtype) for x in self._samples[0][1]]
        function = functools.partial(compute_cell_scores, self.model)
        return tf.function(function, [_IMAGE_SPEC, specs], autograph=False)


def compute_cell_scores(
    model: Model, image: tf.Tensor, encoded: Sequence[tf.Tensor] = ()
) -> dict[str, tf.Tensor]:
    """Returns the calibration's named scores [1, rows, columns], before any refinement."""
    assert model.calibration
    rollout = Rollout(model, Mode.INFERENCE)
    context = rollout.compute_context(image, features=rollout.compute_features(image, encoded))
    decision = rollout.evaluate_policy(context, rollout.get_initial_state(context))
    return model.calibration.score_cells(decision, tf.nn.softmax(context.logits))
