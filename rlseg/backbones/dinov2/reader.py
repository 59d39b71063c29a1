"""DINOv2, as the transformers library saves it."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rlseg.backbones.dinov2.layers import HEAD_WIDTH
from rlseg.backbones.dinov2.spec import TransformerSpec
from rlseg.backbones.key_prefixes import find_key_prefix, select_by_prefix
from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.utils.errors import UserError, check_argument, format_list

MARKER_KEY = "embeddings.cls_token"
_BACKBONE_MODULES = ("embeddings.", "encoder.", "layernorm.")  # any other module is a task head
_SUPPORTED_MODELS_HINT = (
    "Use facebook/dinov2-small, -base or -large, or dinov2-with-registers in those sizes."
)
# variable name: (the checkpoint's name, the layer scale that follows it)
_DENSE_LAYERS = {
    "query": ("attention.attention.query", None),
    "key": ("attention.attention.key", None),
    "value": ("attention.attention.value", None),
    "attended": ("attention.output.dense", "layer_scale1"),
    "widen": ("mlp.fc1", None),
    "narrow": ("mlp.fc2", "layer_scale2"),
}


def translate_state(path: Path, state: Arrays, config: dict[str, Any]) -> Pretrained | None:
    prefix = find_key_prefix(path, state, MARKER_KEY)
    if prefix is None:
        return None
    check_layer_config(str(path), config)
    remaining = {
        name: np.asarray(array, np.float32)
        for name, array in select_by_prefix(state, prefix).items()
        if name.startswith(_BACKBONE_MODULES)
    }
    remaining.pop("embeddings.mask_token", None)
    try:
        spec, arrays = _pop_weights(remaining)
    except KeyError as error:
        raise UserError(f"{path} is not a complete DINOv2: it lacks {error}.") from None
    check_argument(
        not remaining,
        f"{path} has weights that rlseg's DINOv2 does not support:{format_list(list(remaining))}",
    )
    return Pretrained(
        path, spec, {f"backbone/transformer/{name}": array for name, array in arrays.items()}
    )


def _pop_weights(state: Arrays) -> tuple[TransformerSpec, Arrays]:
    """Removes the known arrays from `state`, and returns the spec and the arrays by variable name."""
    kernel = state.pop("embeddings.patch_embeddings.projection.weight")
    positions = state.pop("embeddings.position_embeddings")
    width = len(kernel)
    patch_size = kernel.shape[-1]
    grid_size = math.isqrt(positions.shape[1] - 1)
    depth = sum(name.endswith("norm1.weight") for name in state)
    registers = state.pop("embeddings.register_tokens", positions[:, :0])
    arrays = {
        "patches/kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, width),
        "patches/bias": state.pop("embeddings.patch_embeddings.projection.bias"),
        "first_token": np.concatenate([state.pop(MARKER_KEY) + positions[:, :1], registers], 1),
        "positions": positions[:, 1:].reshape(1, grid_size, grid_size, width),
    }
    norms = {"norm": "layernorm"}
    for index in range(depth):
        layer = f"encoder.layer.{index}"
        norms |= {f"layer{index}/norm{n}": f"{layer}.norm{n}" for n in (1, 2)}
        for name, (source_name, scale) in _DENSE_LAYERS.items():
            factor = state.pop(f"{layer}.{scale}.lambda1") if scale else 1
            arrays[f"layer{index}/{name}/kernel"] = (
                state.pop(f"{layer}.{source_name}.weight").T * factor
            )
            arrays[f"layer{index}/{name}/bias"] = state.pop(f"{layer}.{source_name}.bias") * factor
    for name, source_name in norms.items():
        arrays[f"{name}/scale"] = state.pop(f"{source_name}.weight")
        arrays[f"{name}/shift"] = state.pop(f"{source_name}.bias")
    return TransformerSpec(
        "DINOv2", depth, width, patch_size, grid_size, registers.shape[1]
    ), arrays


def check_hub_config(name: str, config: dict[str, Any]) -> None:
    """Raises `UserError` if a Hub model's config.json is unsupported, before its weights download."""
    architectures = config.get("architectures") or ["model of unknown type"]
    check_argument(
        architectures[0].startswith("Dinov2"),
        f"{name} is a {architectures[0]}, and not a DINOv2. {_SUPPORTED_MODELS_HINT}",
    )
    check_layer_config(name, config)


def check_layer_config(name: str, config: dict[str, Any]) -> None:
    """Raises if config.json, or its `backbone_config`, describes layers that are not implemented."""
    config = config.get("backbone_config") or config
    head_count = config.get("num_attention_heads")
    check_argument(
        not config.get("use_swiglu_ffn")
        and config.get("mlp_ratio", 4) == 4
        and config.get("hidden_act", "gelu") == "gelu"
        and (head_count is None or config.get("hidden_size", 768) == HEAD_WIDTH * head_count),
        f"{name} has unsupported layers, such as the giant model's SwiGLU: rlseg needs GELU, "
        f"mlp_ratio = 4 and attention heads of width {HEAD_WIDTH}. {_SUPPORTED_MODELS_HINT}",
    )
