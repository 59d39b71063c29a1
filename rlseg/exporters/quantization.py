"""Quantizes the backbone of an ONNX model to 8 bits."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer

from rlseg.utils.errors import check_argument

_BLOCK_SIZE = 64  # values that share a scale
_MIN_WEIGHT_COUNT = 64 * 384  # a MatMul with fewer weights stays float32


def supports_transformers() -> bool:
    """Returns whether the installed ONNX Runtime's `MatMulNBitsQuantizer` accepts `bits`."""
    return tuple(map(int, re.findall(r"\d+", onnxruntime.__version__))) >= (1, 24, 1)


def check_transformer_support() -> None:
    check_argument(
        supports_transformers(),
        "--format onnx_int8 of a DINOv2 model needs onnxruntime 1.24.1 or later, which needs Python "
        f"3.11 or later. Version {onnxruntime.__version__} is installed. Upgrade it, or use "
        "--format onnx.",
    )


def quantize_transformer(model_bytes: bytes) -> bytes:
    """Quantizes MatMuls with a scale for each block, since a few channels have outlier values."""
    model = onnx.load_from_string(model_bytes)
    large_weights = {
        weight.name
        for weight in model.graph.initializer
        if np.prod(weight.dims) >= _MIN_WEIGHT_COUNT
    }
    excluded_nodes = [
        node.name for node in model.graph.node if not large_weights & {*node.input[1:2]}
    ]
    config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(
        _BLOCK_SIZE, is_symmetric=True, accuracy_level=4, bits=8
    )
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model, bits=8, nodes_to_exclude=excluded_nodes, algo_config=config
    )
    quantizer.process()
    return quantizer.model.model.SerializeToString()


def quantize_convolutions(model_bytes: bytes, inputs: Iterable[np.ndarray]) -> bytes:
    """Quantizes convolutions with static activation scales, calibrated on `inputs`."""
    feeds = ({"images": images} for images in inputs)

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(model_bytes)
        quantization.quantize_static(
            path,
            path,
            CalibrationReader(),
            op_types_to_quantize=["Conv"],
            per_channel=True,
            reduce_range=True,  # otherwise sums overflow on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return path.read_bytes()
