"""The DINOv2 family's registry entry."""

from rlseg.backbones.dinov2 import reader
from rlseg.backbones.dinov2.network import DINOv2
from rlseg.backbones.dinov2.spec import TransformerSpec
from rlseg.backbones.registry import BackboneFamily

DINOV2_FAMILY = BackboneFamily(
    spec_type=TransformerSpec,
    network=DINOv2,
    translate_state=reader.translate_state,
    hub_pattern=r"facebook/[\w.-]+",
    check_hub_config=reader.check_hub_config,
    gin_file="fast.gin",
)
