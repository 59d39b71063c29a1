"""Selects the precision and the kernels that suit the hardware."""

import functools
import os

import gin
import tensorflow as tf
from archspec.cpu.detect import detected_info

from rlseg.nn.scope import ComputeConfig
from rlseg.utils.errors import check_argument

PRECISIONS = ("auto", "float32", "bfloat16", "float16")


@gin.configurable("arithmetic")
def resolve_compute_config(precision: str = "auto", xla: bool | None = None) -> ComputeConfig:
    """Returns the compute configuration for the visible devices.

    Args:
        precision: "float32", "bfloat16", "float16", or "auto" for the fastest supported one.
        xla: Whether XLA compiles the step. By default it does on GPUs only, as it is slower on a CPU.
    """
    check_argument(
        precision in PRECISIONS, f"PRECISION must be one of {PRECISIONS}, not {precision!r}."
    )
    gpus = tf.config.get_visible_devices("GPU")
    if precision == "auto":
        precision = _select_gpu_precision(gpus) if gpus else _select_cpu_precision()
    xla = bool(gpus) if xla is None else xla
    if precision == "float32":
        # Otherwise a GPU multiplies in TF32, which keeps only ten bits.
        tf.config.experimental.enable_tensor_float_32_execution(False)
    # Winograd saves multiplications, which matrix units make cheap.
    # In float16 its transforms could overflow.
    has_matrix_units = precision == "bfloat16" and "amx_bf16" in _get_cpu_features()
    winograd = not (gpus or xla or has_matrix_units or precision == "float16")
    onednn = _has_onednn() and not (gpus or xla)
    avx2 = onednn and precision == "float32" and "avx512f" not in _get_cpu_features()
    return ComputeConfig(tf.as_dtype(precision), winograd, xla, onednn, avx2)


def _select_gpu_precision(gpus: list[tf.config.PhysicalDevice]) -> str:
    details = map(tf.config.experimental.get_device_details, gpus)
    min_capability = min(
        device_details.get("compute_capability", (0, 0)) for device_details in details
    )
    if min_capability >= (8, 0):
        return "bfloat16"
    return "float16" if min_capability >= (7, 0) else "float32"


def _select_cpu_precision() -> str:
    # Without oneDNN, bfloat16 gradients are some 30 times slower than float32's.
    return "bfloat16" if _has_onednn() and "avx512_bf16" in _get_cpu_features() else "float32"


def _has_onednn() -> bool:
    default_value = str("avx512_bf16" in _get_cpu_features())
    is_enabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS", default_value).lower() not in (
        "0",
        "false",
    )
    return is_enabled and bool({"avx2", "avx512_bf16"} & _get_cpu_features())


@functools.cache
def _get_cpu_features() -> set[str]:
    return set(detected_info().features)
