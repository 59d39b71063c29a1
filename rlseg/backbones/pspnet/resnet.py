"""ResNet, with strides replaced by dilation beyond a given output stride."""

from itertools import pairwise

import tensorflow as tf

from rlseg.backbones.pspnet.spec import DEPTHS, ResNetSpec
from rlseg.nn.layers import ConvNorm
from rlseg.nn.norms import Norm
from rlseg.nn.scope import Scope


class ResidualBlock:
    """A basic or bottleneck block, depending on `spec.depth`."""

    def __init__(
        self,
        scope: Scope,
        norm: Norm,
        spec: ResNetSpec,
        in_channels: int,
        width: int,
        stride: int,
        dilations: tuple[int, int],
    ) -> None:
        # Each convolution's (kernel_size, out_channels, stride, dilation).
        if DEPTHS[spec.depth][1]:
            first_stride, second_stride = (stride, 1) if spec.stride_in_first_conv else (1, stride)
            conv_specs = [
                (1, width, first_stride, 1),
                (3, width, second_stride, dilations[0]),
                (1, 4 * width, 1, 1),
            ]
        else:
            second_dilation = dilations[1] if spec.dilates_second_conv else 1
            conv_specs = [(3, width, stride, dilations[0]), (3, width, 1, second_dilation)]
        self.convs = []
        self.out_channels = in_channels
        for number, (kernel_size, out_channels, conv_stride, dilation) in enumerate(conv_specs, 1):
            conv_scope = scope / f"conv{number}"
            self.convs.append(
                ConvNorm(
                    conv_scope,
                    norm,
                    kernel_size,
                    self.out_channels,
                    out_channels,
                    stride=conv_stride,
                    dilation=dilation,
                )
            )
            self.out_channels = out_channels
        self.shortcut = None
        if stride > 1 or in_channels != self.out_channels:
            self.shortcut = ConvNorm(
                scope / "shortcut", norm, 1, in_channels, self.out_channels, stride=stride
            )

    def __call__(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        y = x
        for conv in self.convs[:-1]:
            y = tf.nn.relu(conv(y, training))
        shortcut = self.shortcut(x, training) if self.shortcut else x
        return tf.nn.relu(self.convs[-1](y, training) + shortcut)


class ResNet:
    """The stem and the first `stage_count` stages of a ResNet."""

    def __init__(
        self, scope: Scope, norm: Norm, spec: ResNetSpec, output_stride: int, stage_count: int
    ) -> None:
        kernel_size = 7 if len(spec.stem) == 1 else 3
        self.stem = [
            ConvNorm(
                scope / f"stem{n}",
                norm,
                kernel_size,
                in_channels,
                out_channels,
                stride=2 if n == 1 else 1,
            )
            for n, (in_channels, out_channels) in enumerate(pairwise([3, *spec.stem]), 1)
        ]
        self.stages: list[list[ResidualBlock]] = []
        self.stride = 4
        dilation = 1
        channels = spec.stem[-1]
        for stage_index, block_count in enumerate(DEPTHS[spec.depth][0][:stage_count]):
            stride = 2 if stage_index else 1
            previous_dilation = dilation
            if self.stride * stride > output_stride:
                dilation *= stride
                stride = 1
            self.stride *= stride
            self.stages.append([])
            for block_index in range(block_count):
                block = ResidualBlock(
                    scope / f"stage{stage_index + 1}" / f"block{block_index}",
                    norm,
                    spec,
                    channels,
                    spec.width * 2**stage_index,
                    1 if block_index else stride,
                    (
                        previous_dilation
                        if spec.gradual_dilation and not block_index
                        else dilation,
                        dilation,
                    ),
                )
                self.stages[-1].append(block)
                channels = block.out_channels

    def __call__(self, x: tf.Tensor, training: bool) -> list[tf.Tensor]:
        """Returns the output of each stage."""
        for conv in self.stem:
            x = tf.nn.relu(conv(x, training))
        # After a ReLU, padding with zeros cannot change a maximum.
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
        outputs = []
        for stage in self.stages:
            for block in stage:
                x = block(x, training)
            outputs.append(x)
        return outputs
