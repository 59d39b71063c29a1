"""The head that makes the first prediction, which every method starts from."""

import gin
import tensorflow as tf

from rlseg.nn.feature_stack import FeatureStack, StackConv
from rlseg.nn.layers import OutputConv
from rlseg.nn.norms import FrozenBatchNorm, GroupNorm
from rlseg.nn.rng import StatelessRng, dropout
from rlseg.nn.scope import Scope
from rlseg.parts import HeadSpec
from rlseg.utils.errors import check_argument, check_integer


@gin.configurable(denylist=["scope", "spec", "pretrained_width"])
class BaseHead:
    """Predicts each cell's class from the features alone.

    Args:
        pretrained_width: The hidden width of a checkpoint's classifier, whose architecture the head
            then has, or None.
        width: The hidden width, unless `pretrained_width` is set.
        dropout: The dropout rate before the output layer.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        pretrained_width: int | None,
        *,
        width: int = 512,
        dropout: float = 0.1,
    ) -> None:
        check_head_arguments(width, dropout)
        width = pretrained_width or width
        self.conv = StackConv(
            scope / "block", spec.channels, width, spec.geometry.aligned, sum(spec.channels)
        )
        self.norm: GroupNorm | FrozenBatchNorm
        if pretrained_width:
            self.norm = FrozenBatchNorm(scope.freeze() / "block", width)
        else:
            self.norm = GroupNorm(scope / "block", width)
        self.output = OutputConv(scope / "output", width, spec.classes, bias=True)
        self.dropout = dropout

    def __call__(self, features: FeatureStack, rng: StatelessRng | None) -> tf.Tensor:
        x = tf.nn.relu(self.norm(self.conv(features)))
        return self.output(dropout(x, self.dropout, rng, "base"))


def check_head_arguments(width: int, dropout: float) -> None:
    check_integer("A head's width", width, 1)
    check_argument(
        0 <= dropout < 1, f"A head's dropout must be from 0 to below 1, not {dropout!r}."
    )
