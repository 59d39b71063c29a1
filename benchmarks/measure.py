"""Measures the time of a function, or the time and peak memory of a module in a subprocess."""

import atexit
import contextlib
import json
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from subprocess import PIPE
from typing import Any, NamedTuple


class ProcessMeasurement(NamedTuple):
    seconds: float
    gigabytes: float  # peak memory
    lines: list[str]  # of stdout

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_first_and_median(function: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Returns the seconds of the first call, and the median seconds of `repeats` later calls."""
    first, *later = (measure_seconds(function) for _ in range(1 + repeats))
    return first, statistics.median(later)


def measure_subprocess(module: str, *arguments: object) -> ProcessMeasurement:
    """Runs `python -m module` through this module, which appends the peak memory to its output."""
    command = [sys.executable, "-m", "benchmarks.measure", module, *map(str, arguments)]
    start_time = time.perf_counter()
    *lines, peak_bytes = subprocess.check_output(command, encoding="utf-8").splitlines()
    return ProcessMeasurement(time.perf_counter() - start_time, int(peak_bytes) / 1e9, lines)


def run_torch_baseline(python: str, module: str, *arguments: object) -> Any:
    """Runs `module` in the interpreter `python`, and returns the JSON value that it prints."""
    return json.loads(subprocess.check_output([python, "-m", module, *map(str, arguments)]))


@contextlib.contextmanager
def start_peer_timer(python: str) -> Iterator[Callable[..., float]]:
    """Yields a proxy for `peers.timing.time_operation`, run by `python`, which must have PyTorch."""
    command = [python, "-m", "benchmarks.peers.timing"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, encoding="utf-8") as process:

        def time_operation(**request: object) -> float:
            assert process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            seconds = float(process.stdout.readline())
            time.sleep(0.2)  # PyTorch's threads busy-wait briefly after each call
            return seconds

        yield time_operation


def make_gin_flags(*bindings: str) -> list[str]:
    return [text for binding in bindings for text in ("--gin_param", binding)]


if __name__ == "__main__":
    from rlseg.utils.memory import get_peak_memory_bytes

    atexit.register(lambda: print(get_peak_memory_bytes()))
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
