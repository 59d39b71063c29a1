"""Runs the speed benchmarks sequentially, each with its baseline."""

import argparse
import subprocess
import sys

BENCHMARKS = ("pipeline", "transformer", "prediction", "step", "commands")  # fastest first
TORCH_BENCHMARKS = BENCHMARKS[:3]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--torch", help="a Python interpreter with PyTorch, for the baselines")
    torch_python = parser.parse_args().torch
    for name in BENCHMARKS:
        print(f"\npython -m benchmarks.{name}", flush=True)
        flags = ["--torch", torch_python] if torch_python and name in TORCH_BENCHMARKS else []
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], check=True)
