"""Checks the NVIDIA GPUs against the installed TensorFlow and cuDNN."""

import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlseg.utils.errors import check_argument

logger = logging.getLogger(__name__)

_NEW_CUDNN_MIN_CAPABILITY = (7, 5)
_NEW_CUDNN_VERSION = (9, 11)


def check_gpus(gpu_details: Sequence[Mapping[str, Any]], include_dir: str) -> None:
    """Rejects an unsupported GPU, and warns about one that needs PTX compilation at start-up.

    Args:
        gpu_details: TensorFlow's device details for each GPU.
        include_dir: TensorFlow's headers, which list the compute capabilities that it was built for.
    """
    header = Path(include_dir, "third_party/gpus/cuda/cuda_config.h")
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    built_capabilities = re.findall(
        r"\d+", "".join(re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES(.*)", text))
    )
    max_major_version = max(
        (int(capability) // 10 for capability in built_capabilities), default=None
    )
    cudnn_version = next(
        (d.version for d in importlib.metadata.distributions(name="nvidia-cudnn-cu12")), "0"
    )
    has_new_cudnn = tuple(map(int, re.findall(r"\d+", cudnn_version))) >= _NEW_CUDNN_VERSION
    capabilities = {
        details["device_name"]: details["compute_capability"]
        for details in gpu_details
        if "compute_capability" in details
    }
    for name, capability in capabilities.items():
        gpu = f"{name} (compute capability {capability[0]}.{capability[1]})"
        check_argument(
            capability >= _NEW_CUDNN_MIN_CAPABILITY or not has_new_cudnn,
            f'cuDNN {cudnn_version} no longer runs on {gpu}. Run `pip install "nvidia-cudnn-cu12<9.11"`, '
            "or hide the GPU with CUDA_VISIBLE_DEVICES.",
        )
        if max_major_version is not None and capability[0] > max_major_version:
            logger.warning(
                f"Warning: this TensorFlow has no code for {gpu}, so it must compile some now. "
                "That can take half an hour, or fail. Set CUDA_CACHE_MAXSIZE=4000000000 so that it "
                "is done only once, or install a TensorFlow that was built for this GPU."
            )


def warn_if_gpu_unused() -> None:
    """Logs why training uses the CPU, if the machine has an NVIDIA GPU."""
    executable = shutil.which("nvidia-smi")
    if executable is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    listing = subprocess.run(
        [executable, "-L"], capture_output=True, text=True, errors="replace"
    ).stdout
    if not listing.startswith("GPU"):
        return
    cause = (
        "TensorFlow has no GPU support on native Windows. Run rlseg inside WSL2 (docs/devices.md)"
        if sys.platform == "win32"
        else 'TensorFlow cannot load CUDA. In the rlseg checkout run `pip install ".[gpu]"`, and '
        "check the driver's version, CUDA_VISIBLE_DEVICES, and that the GPU's compute capability "
        "is 6 or more"
    )
    logger.warning(
        f"Warning: training on the CPU, though this machine has {listing.splitlines()[0]}.\n"
        f"{cause}. To choose the CPU and silence this, set CUDA_VISIBLE_DEVICES=-1."
    )
