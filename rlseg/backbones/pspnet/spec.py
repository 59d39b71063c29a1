"""A ResNet checkpoint's architecture. A run stores it, and so does not need the checkpoint again."""

from msgspec.structs import replace

from rlseg.backbones.pretrained import BackboneSpec
from rlseg.nn.inputs import IMAGENET_MEAN, IMAGENET_STD

# depth: (blocks in each stage, whether they are bottlenecks)
DEPTHS = {
    10: ((1, 1, 1, 1), False),
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
}


class ResNetSpec(BackboneSpec, frozen=True, tag="resnet"):
    family: str
    depth: int
    width: int  # of the first stage's 3x3 convolutions
    stem: tuple[int, ...]  # one width for a 7x7 stem, three for a 3x3 one
    pyramid_width: int | None = None
    output_stride: int = 8
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    bgr: bool = False
    aligned: bool = True
    pads_images: bool = True
    stride_in_first_conv: bool = False
    gradual_dilation: bool = True  # a stage's first block keeps the previous stage's dilation
    dilates_second_conv: bool = True  # of a basic block

    def __str__(self) -> str:
        if self.pyramid_width:
            return f"a {self.family} PSPNet-{self.depth}"
        return f"a {self.family} ResNet-{self.depth}, which has no pyramid,"

    def scale_width(self, multiplier: float) -> "ResNetSpec":
        """Returns a narrower ResNet's spec. It has no pyramid or classifier, as those cannot be sliced."""
        width, *stem = (
            max(round(multiplier * channels), 1) for channels in (self.width, *self.stem)
        )
        headless = replace(self, pyramid_width=None, classifier_width=None, classes=None)
        return self if multiplier == 1 else replace(headless, width=width, stem=tuple(stem))
