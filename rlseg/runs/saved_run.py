"""Reads one checkpoint of the run that `--weights` or `--teacher` specifies."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlseg.backbones.pretrained import BackboneSpec, hash_arrays
from rlseg.backbones.sources import is_model_directory
from rlseg.data.labels.classes import Classes
from rlseg.runs.directory import RunDirectory


@dataclass(frozen=True)
class SavedRun:
    """The weights of one checkpoint, with the run's classes and backbone architecture."""

    run_directory: RunDirectory
    step: int
    classes: Classes
    spec: BackboneSpec | None
    arrays: dict[str, np.ndarray]

    @property
    def fingerprint(self) -> str:
        return f"step {self.step}, {hash_arrays(self.arrays)}"

    def __str__(self) -> str:
        return f"step {self.step} of {self.run_directory.path}"


def find_run_directory(path: Path) -> Path | None:
    """Returns the run directory for a run or checkpoint `path`, or None for any other path."""
    if path.suffix == ".npz":
        return path.parent.parent
    is_run = RunDirectory(path).metadata_path.is_file() or (
        path.is_dir() and not is_model_directory(path)
    )
    return path if is_run else None


def read_run(path: Path) -> SavedRun:
    """Reads the checkpoint file `path`, or the best checkpoint if `path` is a run directory."""
    run_directory = RunDirectory(find_run_directory(path) or path)
    metadata = run_directory.read_metadata()
    step = run_directory.resolve_step(
        "best" if path == run_directory.path else path.stem.removeprefix("step-")
    )
    return SavedRun(
        run_directory,
        step,
        metadata.reading.classes,
        metadata.spec,
        run_directory.checkpoints.read_arrays(step),
    )
