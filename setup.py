import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
# Parsed, not imported, since the dependencies are not installed yet.
(VERSION,) = re.findall(r'__version__ = "(.+)"', (ROOT / "rlseg/__init__.py").read_text("utf-8"))
ONNX = [
    "onnx_ir",
    # A transformer's int8 export needs 1.24.1, which has no wheel for Python 3.10.
    "onnxruntime>=1.24.1; python_version >= '3.11'",
    "onnxruntime>=1.23.2; python_version < '3.11'",
    "tf2onnx>=1.17",
]

setup(
    name="rlseg",
    version=VERSION,
    description="A reinforcement-learning trainer for semantic segmentation",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.15",  # the versions for which TensorFlow 2.22 has wheels
    packages=[*find_packages(include=["rlseg", "rlseg.*"]), "rlseg.configs", "rlseg.data.tables"],
    # The folder gin/ cannot be a package of that name: it would hide the library.
    package_dir={"rlseg.configs": "gin"},
    package_data={
        "rlseg.configs": ["*.gin"],
        "rlseg.data.tables": ["*.csv"],
        "rlseg.reports": ["*.jinja"],
        "rlseg.runs.migrations": ["*.gin"],
    },
    install_requires=[
        "archspec>=0.2.5",
        "cachetools>=6.1",
        "defusedxml>=0.7",
        "filelock>=3.13",
        "gin-config==0.5.*",
        "h5py>=3.11",
        "huggingface_hub>=0.30",
        "imagecodecs>=2024.9",
        "jinja2>=3.1",
        "keras>=3.12,<4",  # TensorFlow imports it, with no upper bound
        "matplotlib>=3.9",
        "ml_dtypes>=0.5",
        "msgspec>=0.19",
        "numpy>=2.2,<2.6",  # TensorFlow 2.22 fails to import under NumPy 2.6
        "pi-heif>=1",
        "pillow>=11.3",
        "platformdirs>=4",
        "pooch>=1.8",
        "psutil>=6",
        "pycocotools>=2.0.8",
        "pyyaml>=6",
        "safetensors>=0.4",
        "scikit-image>=0.25",
        "scipy>=1.13",
        "tensorboard==2.22.*",
        "tensorflow==2.22.*",  # it bounds protobuf, h5py and ml_dtypes itself
        "tifffile>=2024.9",
        "tqdm>=4.66",
    ],
    extras_require={
        "gpu": [
            "tensorflow[and-cuda]; sys_platform == 'linux'",
            # cuDNN 9.11 dropped the V100 and older cards.
            "nvidia-cudnn-cu12<9.11; sys_platform == 'linux'",
        ],
        "onnx": ONNX,
        "test": [
            *ONNX,
            "docstring_parser",
            "import-linter",
            "mypy",
            "openvino",
            "pytest",
            "pytest-xdist>=3.8",
            "ruff",
            "scikit-learn",
            "setuptools>=70.1",
        ],
    },
)
