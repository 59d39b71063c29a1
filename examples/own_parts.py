"""A backbone, a reward and a policy loss from outside the package. own_parts.gin binds them."""

import gin
import tensorflow as tf

from rlseg.nn.inputs import standardise
from rlseg.nn.layers import BiasedConv
from rlseg.nn.resampling import Geometry, pool
from rlseg.parts import Backbone, Reward
from rlseg.rl.actor_critic import actor_critic


@gin.configurable(allowlist=["width"])
class Patches(Backbone):
    """Projects each 8x8 patch of pixels to a feature vector."""

    def __init__(self, scope, spec, frozen, *, width=32):
        self.geometry = Geometry(stride=8, aligned=False, multiple=8)
        self.channels = [width, width]
        self.conv = BiasedConv(scope / "patches", 1, 8 * 8 * 3, width)
        self.dtype = scope.arithmetic.dtype

    def encode(self, images, training):
        patches = tf.nn.space_to_depth(self.geometry.pad(standardise(images)), 8)
        return [tf.nn.relu(self.conv(tf.cast(patches, self.dtype)))]

    def stack(self, encoded):
        return [*encoded, *pool(encoded[0], (1,))]


@gin.configurable
class RightAfterwards(Reward):
    """Returns a reward of 1 where the prediction after a step is correct."""

    def __call__(self, predicted, actions, targets):
        return tf.cast(predicted[1:] == targets.under_logits, tf.float32)


@gin.configurable(allowlist=["weight"])
def with_small_logits(decision, actions, returns, valid_mask, weight=0.01):
    """Adds a term that keeps the policy's logits small."""
    squared_norm = tf.reduce_sum(tf.square(decision.logits), -1)
    terms = actor_critic(decision, actions, returns, valid_mask)
    return terms | {"small_logits": weight * tf.reduce_sum(squared_norm * valid_mask)}
