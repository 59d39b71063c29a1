"""Prints the seconds that PyTorch takes from an image to PSPNet-50's 150-class labels.

The network is the Caffe one, with random weights, batch norm folded in, and channels last.
"""

import sys

import torch
from torch import nn
from torch.nn import functional

from benchmarks.measure import measure_first_and_median


def build_conv_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2 * dilation, dilation
    )
    return nn.Sequential(layer, nn.ReLU(inplace=True))


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            build_conv_relu(in_channels, width, 1, stride),
            build_conv_relu(width, width, 3, dilation=dilation),
            nn.Conv2d(width, 4 * width, 1),
        )
        is_identity = in_channels == 4 * width
        self.shortcut = (
            nn.Identity() if is_identity else nn.Conv2d(in_channels, 4 * width, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class PSPNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [
            build_conv_relu(3, 64, 3, 2),
            build_conv_relu(64, 64, 3),
            build_conv_relu(64, 128, 3),
            nn.MaxPool2d(3, 2, 1),
        ]
        in_channels = 128
        for width, block_count, stride, dilation in (
            (64, 3, 1, 1),
            (128, 4, 2, 1),
            (256, 6, 1, 2),
            (512, 3, 1, 4),
        ):
            for block_index in range(block_count):
                layers.append(
                    Bottleneck(in_channels, width, 1 if block_index else stride, dilation)
                )
                in_channels = 4 * width
        self.resnet = nn.Sequential(*layers)
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), build_conv_relu(2048, 512, 1))
            for bins in (6, 3, 2, 1)
        )
        self.classifier = nn.Sequential(build_conv_relu(4096, 512, 3), nn.Conv2d(512, 150, 1))

    @torch.inference_mode()
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.resnet((images - 120).permute(0, 3, 1, 2))
        x = torch.cat([x, *(resize(branch(x), x.shape[2:]) for branch in self.pyramid)], 1)
        return resize(self.classifier(x), images.shape[1:3]).argmax(1)


def resize(x: torch.Tensor, size: torch.Size) -> torch.Tensor:
    return functional.interpolate(x, size, mode="bilinear", align_corners=True)


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[1])
    network = PSPNet().to(dtype=dtype, memory_format=torch.channels_last)
    image = torch.randint(256, (1, *map(int, sys.argv[2:]), 3), dtype=torch.uint8)
    print(measure_first_and_median(lambda: network(image.to(dtype)), 5)[1])
