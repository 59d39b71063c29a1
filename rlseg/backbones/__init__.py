"""The networks that turn an image into features, and the readers of their checkpoints."""

from rlseg.backbones.dinov2.family import DINOV2_FAMILY
from rlseg.backbones.pspnet.family import RESNET_FAMILY
from rlseg.backbones.registry import register_family

register_family(RESNET_FAMILY)
register_family(DINOV2_FAMILY)
