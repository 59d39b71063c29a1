"""Semantic segmentation with a reinforcement-learned rollout."""

import importlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rlseg.utils.errors import UserError
from rlseg.utils.logging import log_to_console
from rlseg.utils.tensorflow_setup import start_tensorflow

if TYPE_CHECKING:
    from rlseg.segmenter import Segmenter

__all__ = ["UserError", "fit", "load"]
__version__ = "0.3.0.dev0"

_STARTUP_LOCK = threading.Lock()
_TRAINING_LOCK = threading.RLock()  # training configures the process-wide logger


def fit(
    gin_files: str | Path | Sequence[str | Path],
    *,
    gin_params: str | Sequence[str] = (),
    data_dir: str | Path | None = None,
    images: str | None = None,
    masks: str | None = None,
    weights: str | Path | None = None,
    teacher: str | Path | None = None,
    unlabelled_dir: str | Path | None = None,
    run_dir: str | Path | None = None,
) -> "Segmenter":
    """Trains or resumes a run, like the `train` command.

    Ctrl-C saves a checkpoint before it interrupts. The same call then resumes the run.
    Concurrent calls run one at a time; `load` in another thread does not wait for them.

    Args:
        gin_files: One or more gin files: paths, or names of shipped files such as "custom.gin".
            Later files override earlier ones.
        gin_params: One or more gin bindings, such as "MAX_MINUTES=2". They override the files.
        data_dir: The data set's directory.
        images: A glob pattern that selects the image files. Requires `masks`.
        masks: A glob pattern that selects the mask files. Requires `images`.
        weights: The path or name of a pretrained network, or another run's directory.
        teacher: With distill.gin, the teacher's run directory.
        unlabelled_dir: A directory of unlabelled images for the teacher to label.
        run_dir: The run directory. Defaults to `runs/` followed by the stems of `gin_files`,
            joined with "+".

    Returns:
        A `Segmenter` that holds the run's best checkpoint.

    Raises:
        UserError: If the configuration, the data or the run directory is invalid.
    """
    _import_dependencies()
    from rlseg.training.options import TrainOptions
    from rlseg.training.session import train

    options = TrainOptions(
        gin_files=[gin_files] if isinstance(gin_files, str | Path) else gin_files,
        gin_params=_to_sequence(gin_params),
        data_dir=data_dir,
        images=images,
        masks=masks,
        weights=weights,
        teacher=teacher,
        unlabelled_dir=unlabelled_dir,
        run_dir=run_dir,
    )
    with _TRAINING_LOCK, log_to_console():
        train(options)
    return load(options.run_path)


def load(
    run_dir: str | Path, checkpoint: str | int = "best", gin_params: str | Sequence[str] = ()
) -> "Segmenter":
    """Loads a trained run for prediction, evaluation or export.

    Args:
        run_dir: The run directory.
        checkpoint: "best", "latest" or a step number.
        gin_params: One or more gin bindings that override the run's stored configuration, such as
            "LOOK_SHARE=0.5". The run directory is not modified.

    Returns:
        A `Segmenter` that holds the checkpoint's weights.

    Raises:
        UserError: If `run_dir` is not a run, the checkpoint is missing, or a binding is invalid.
    """
    _import_dependencies()
    from rlseg.segmenter import Segmenter

    segmenter = Segmenter(Path(run_dir).expanduser(), _to_sequence(gin_params))
    segmenter.restore(checkpoint)
    return segmenter


def _import_dependencies() -> None:
    """Imports TensorFlow and registers the configurables on first use, which keeps --help fast."""
    with _STARTUP_LOCK:  # start-up temporarily redirects the process's stderr
        start_tensorflow()
        from rlseg.configuration.gin_state import isolate_bindings

        with isolate_bindings():  # gin rejects registration if the caller has finalized its config
            importlib.import_module("rlseg.configurables")


def _to_sequence(gin_params: str | Sequence[str]) -> Sequence[str]:
    return [gin_params] if isinstance(gin_params, str) else gin_params
