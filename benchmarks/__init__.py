"""Benchmarks against baselines. Run each from the checkout, as `python -m benchmarks.NAME`."""

import os
import sys

# Matches rlseg's start-up, which some benchmarks bypass by importing TensorFlow first.
if "tensorflow" not in sys.modules:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
