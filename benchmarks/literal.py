"""A literal implementation of the method: the tests' oracle and the benchmark's baseline.

It concatenates and convolves at every step, with dense one-hot labels, in float32. It is not the
authors' code, and shares none with rlseg. The grid size must be a multiple of 6.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.reference_weights import HEAD_PREFIXES

WeightIterator = Iterator[tf.Variable]


class LiteralModel:
    def __init__(self, weights: dict[str, np.ndarray], dropout: float) -> None:
        self.weights = {
            name: tf.Variable(array, trainable=name.startswith(HEAD_PREFIXES))
            for name, array in weights.items()
        }
        self.trainable = {name: v for name, v in self.weights.items() if v.trainable}
        self.dropout = dropout
        self.class_count = weights["conv6/bias"].size

    def apply_conv_bn(
        self, x: tf.Tensor, name: str, stride: int = 1, dilation: int = 1
    ) -> tf.Tensor:
        kernel = self.weights[f"{name}/kernel"]
        x = tf.nn.convolution(x, kernel, stride, "SAME", dilations=dilation)
        fields = ("moving_mean", "moving_variance", "beta", "gamma")
        return tf.nn.batch_normalization(x, *(self.weights[f"{name}_bn/{f}"] for f in fields), 1e-5)

    def compute_features(self, images: tf.Tensor) -> tf.Tensor:
        x = (tf.cast(images, tf.float32) - [123.68, 116.779, 103.939])[..., ::-1]
        for name, stride in (("conv1_1_3x3_s2", 2), ("conv1_2_3x3", 1), ("conv1_3_3x3", 1)):
            x = tf.nn.relu(self.apply_conv_bn(x, name, stride))
        x = tf.nn.max_pool2d(x, 3, 2, "SAME")
        for stage, block_count, dilation in ((2, 3, 1), (3, 4, 1), (4, 6, 2), (5, 3, 4)):
            for index in range(1, block_count + 1):
                name = f"conv{stage}_{index}"
                stride = 2 if (stage, index) == (3, 1) else 1
                y = tf.nn.relu(self.apply_conv_bn(x, f"{name}_1x1_reduce", stride))
                y = tf.nn.relu(self.apply_conv_bn(y, f"{name}_3x3", dilation=dilation))
                shortcut = self.apply_conv_bn(x, f"{name}_1x1_proj", stride) if index == 1 else x
                x = tf.nn.relu(self.apply_conv_bn(y, f"{name}_1x1_increase") + shortcut)
        branches = [
            resize(tf.nn.relu(self.apply_conv_bn(pool(x, bins), f"conv5_3_pool{bins}_conv")), x)
            for bins in (6, 3, 2, 1)
        ]
        return tf.concat([x, *branches], -1)

    def iterate_weights(self, prefix: str) -> WeightIterator:
        return (variable for name, variable in self.weights.items() if name.startswith(prefix))

    def apply_tower(self, x: tf.Tensor, z: tf.Tensor, weights: WeightIterator) -> tf.Tensor:
        branches = [resize(apply_block(pool(z, bins), weights), z) for bins in (1, 2, 3, 6)]
        s = apply_block(tf.concat([x, z, *branches[::-1]], -1), weights)
        y = apply_block(apply_block(s, weights), weights) + s
        return tf.nn.dropout(apply_block(y, weights) + s, self.dropout)

    def apply_base_head(self, x: tf.Tensor) -> tf.Tensor:
        weights = self.iterate_weights("base_prediction_")
        y = tf.nn.dropout(apply_block(x, weights), self.dropout)
        return convolve(y, weights) + next(weights)

    def apply_classification_head(self, x: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        weights = self.iterate_weights("top_cls/")
        y = self.apply_tower(x, tf.one_hot(context, self.class_count + 1), weights)
        return convolve(y, weights)

    def apply_policy_head(self, x: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        weights = self.iterate_weights("top_plc/")
        y = self.apply_tower(x, tf.stop_gradient(tf.nn.softmax(logits)), weights)
        return tf.nn.log_softmax(convolve(y, weights) + next(weights)), convolve(y, weights)[..., 0]

    def run_rollout(
        self,
        images: tf.Tensor,
        labels: tf.Tensor,
        step_count: int,
        fixed_actions: tf.Tensor | None = None,
    ) -> dict[str, Any]:
        """Returns the rollout's arrays and its summed losses. Pixels labelled 255 are ignored.

        Actions are sampled from the policy, unless `fixed_actions` [step_count, batch, rows, columns]
        is given.
        """
        x = self.compute_features(images)
        logits = [self.apply_base_head(x)]
        decisions = []
        actions = []
        for t in range(step_count):
            decisions.append(self.apply_policy_head(x, logits[t]))
            adopt_probability = tf.exp(decisions[t][0][..., 1])
            sampled = tf.cast(
                tf.random.uniform(adopt_probability.shape) < adopt_probability, tf.int32
            )
            actions.append(sampled if fixed_actions is None else fixed_actions[t])
            context = (tf.argmax(logits[t], -1, tf.int32) + 1) * actions[t]
            logits.append(logits[0] + self.apply_classification_head(x, context))
        decisions.append(self.apply_policy_head(x, logits[-1]))

        is_correct = [tf.argmax(step, -1, tf.int32) == labels[:, ::8, ::8] for step in logits]
        rewards = [
            compute_reward(is_correct[t], is_correct[t + 1], tf.cast(actions[t], tf.float32))
            for t in range(step_count)
        ]
        one_hot = tf.one_hot(labels, self.class_count)
        losses = dict.fromkeys(("classification", "policy", "value", "negative_entropy"), 0.0)
        for step in logits:
            terms = tf.nn.softmax_cross_entropy_with_logits(one_hot, resize(step, images))
            losses["classification"] += tf.reduce_sum(terms * tf.cast(labels != 255, tf.float32))
        returns = decisions[-1][1]
        for t in reversed(range(step_count)):
            log_pi, value = decisions[t]
            returns = tf.stop_gradient(rewards[t] + 0.9 * returns)
            action_log_pi = tf.reduce_sum(log_pi * tf.one_hot(actions[t], 2), -1)
            losses["policy"] -= tf.reduce_sum(action_log_pi * tf.stop_gradient(returns - value))
            losses["value"] += tf.reduce_sum(tf.square(returns - value))
            losses["negative_entropy"] += tf.reduce_sum(tf.exp(log_pi) * log_pi)
        losses["total"] = sum(losses.values()) - 0.95 * losses["negative_entropy"]
        return {
            "features_every_16th": x[..., ::16],
            "logits": tf.stack(logits),
            "adopt_probability": tf.stack([tf.exp(log_pi[..., 1]) for log_pi, _ in decisions]),
            "values": tf.stack([value for _, value in decisions]),
            "rewards": tf.stack(rewards),
            "losses": losses,
        }

    def compute_gradients(self, *arguments: Any) -> tuple[dict[str, Any], dict[str, tf.Tensor]]:
        with tf.GradientTape() as tape:
            outputs = self.run_rollout(*arguments)
        return outputs, tape.gradient(outputs["losses"]["total"], self.trainable)


def convolve(x: tf.Tensor, weights: WeightIterator) -> tf.Tensor:
    return tf.nn.conv2d(x, next(weights), 1, "SAME")


def apply_block(x: tf.Tensor, weights: WeightIterator) -> tf.Tensor:
    x = convolve(x, weights)
    groups = tf.reshape(x, [*x.shape[:3], -1, 16])
    mean, variance = tf.nn.moments(groups, [1, 2, 4], keepdims=True)
    x = tf.reshape((groups - mean) * tf.math.rsqrt(variance + 1e-5), x.shape)
    return tf.nn.relu(x * tf.reshape(next(weights), [-1]) + tf.reshape(next(weights), [-1]))


def pool(x: tf.Tensor, bins: int) -> tf.Tensor:
    return tf.nn.avg_pool2d(x, x.shape[1] // bins, x.shape[1] // bins, "VALID")


def resize(x: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ResizeBilinear(images=x, size=reference.shape[1:3], align_corners=True)


def compute_reward(was_correct: tf.Tensor, is_correct: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    change = tf.where(was_correct, tf.where(is_correct, 0.5, -1.0), tf.where(is_correct, 1.0, 0.0))
    local_mean = tf.nn.avg_pool2d(change[..., None], 5, 1, "SAME")[..., 0]
    return local_mean + 0.4 * action * tf.cast(was_correct, tf.float32) + 0.2 * (1 - action)
