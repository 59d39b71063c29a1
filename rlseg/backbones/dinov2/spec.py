"""A transformer checkpoint's architecture."""

from typing import ClassVar

from rlseg.backbones.pretrained import BackboneSpec


class TransformerSpec(BackboneSpec, frozen=True, tag="transformer"):
    family: str
    depth: int
    width: int
    patch: int  # the patch size, in pixels
    grid: int  # the size of the position embedding's grid, along each axis
    registers: int = 0  # the number of register tokens
    is_transformer: ClassVar[bool] = True

    def __str__(self) -> str:
        return f"a {self.family} of {self.depth} layers and width {self.width}"
