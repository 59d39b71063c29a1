"""The paper's classification and policy heads.

The features are the same at every rollout step, so each head's `prepare` computes their term of its
first convolution once.
"""

import gin
import tensorflow as tf

from rlseg.methods.base_head import check_head_arguments
from rlseg.nn.feature_stack import FeatureStack, PyramidPooling, StackConv
from rlseg.nn.layers import ConvNorm, OutputConv
from rlseg.nn.norms import GroupNorm
from rlseg.nn.rng import StatelessRng, dropout
from rlseg.nn.scope import Scope
from rlseg.parts import Decision, HeadSpec, Policy, Refiner
from rlseg.utils.errors import check_argument


class Tower:
    """The trunk of both heads: tower(concat(X, encode(Z))), for a map Z of `state_channels`."""

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        state_channels: int,
        width: int,
        encoder_width: int,
        dropout: float,
    ) -> None:
        check_head_arguments(width, dropout)
        check_argument(spec.subcells == 1, "The paper's heads need Model.subcells = 1.")
        self.encoder = PyramidPooling(scope / "encoder", GroupNorm, state_channels, encoder_width)
        encoded_channels = [state_channels, *self.encoder.channels]
        fan_in = sum(spec.channels) + sum(encoded_channels)
        self.prepare = StackConv(
            scope / "prepared", spec.channels, width, spec.geometry.aligned, fan_in
        )
        self.conv = StackConv(
            scope / "state", encoded_channels, width, spec.geometry.aligned, fan_in
        )
        self.norm = GroupNorm(scope / "block1", width)
        self.blocks = [ConvNorm(scope / f"block{n}", GroupNorm, 3, width, width) for n in (2, 3, 4)]
        self.dropout = dropout
        self.name = scope.path

    def __call__(
        self, prepared: tf.Tensor, state: tf.Tensor, rng: StatelessRng | None
    ) -> tf.Tensor:
        state = tf.cast(state, prepared.dtype)
        block2, block3, block4 = self.blocks
        skip = tf.nn.relu(self.norm(prepared + self.conv([state, *self.encoder(state)])))
        y = tf.nn.relu(block3(tf.nn.relu(block2(skip)))) + skip
        return dropout(tf.nn.relu(block4(y)) + skip, self.dropout, rng, self.name)


@gin.configurable(denylist=["scope", "spec", "starts_at_zero"])
class ClassificationHead(Refiner):
    """Corrects the base prediction, given the adopted predictions as context.

    Args:
        width: The tower's width.
        encoder_width: The width of each pyramid branch that encodes the context.
        dropout: The dropout rate before the output layer.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        starts_at_zero: bool,
        *,
        width: int = 512,
        encoder_width: int = 256,
        dropout: float = 0.1,
    ) -> None:
        self.class_count = spec.classes
        self.tower = Tower(scope, spec, spec.classes + 1, width, encoder_width, dropout)
        std = 0.0 if starts_at_zero else 0.01
        self.output = OutputConv(scope / "output", width, spec.classes, bias=False, std=std)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tf.Tensor:
        return self.tower.prepare(features)

    def __call__(
        self,
        prepared: tf.Tensor,
        base: tf.Tensor,
        logits: tf.Tensor,
        actions: tf.Tensor,
        rng: StatelessRng | None,
    ) -> tf.Tensor:
        context = tf.one_hot((tf.argmax(logits, -1, tf.int32) + 1) * actions, self.class_count + 1)
        return base + self.output(self.tower(prepared, context, rng))


@gin.configurable(denylist=["scope", "spec"])
class PolicyHead(Policy):
    """Decides for each cell whether its prediction is adopted as context, and estimates its value.

    Args:
        width: The tower's width.
        encoder_width: The width of each pyramid branch that encodes the prediction.
        dropout: The dropout rate before the output layers.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        *,
        width: int = 512,
        encoder_width: int = 64,
        dropout: float = 0.1,
    ) -> None:
        self.tower = Tower(scope, spec, spec.classes, width, encoder_width, dropout)
        self.actions = OutputConv(scope / "actions", width, 2, bias=True)
        self.value = OutputConv(scope / "value", width, 1, bias=False, std=0.0)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tf.Tensor:
        return self.tower.prepare(features)

    def __call__(
        self,
        prepared: tf.Tensor,
        probabilities: tf.Tensor,
        unrefined_mask: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Decision:
        """Samples the actions in training, and otherwise takes the more probable ones."""
        x = self.tower(prepared, probabilities, rng)
        logits = self.actions(x)
        adopt_probability = tf.nn.softmax(logits)[..., 1]
        threshold = 0.5 if rng is None else rng.uniform("actions", adopt_probability.shape)
        return Decision(
            tf.cast(adopt_probability > threshold, tf.int32), logits, tf.squeeze(self.value(x), -1)
        )
