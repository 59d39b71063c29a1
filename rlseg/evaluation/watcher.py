"""Scores each of a run's checkpoints once, as training writes them."""

import dataclasses
import hashlib
import logging
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from filelock import FileLock, Timeout

from rlseg.data.label_watcher import LabelWatcher
from rlseg.data.pairs import Pair
from rlseg.data.resize_config import ResizeConfig
from rlseg.evaluation.scoring import score_checkpoint
from rlseg.inference.predictor import InferenceConfig
from rlseg.runs import metrics_log
from rlseg.runs.checkpoints import CorruptCheckpointError
from rlseg.runs.directory import RunDirectory
from rlseg.runs.tensorboard_writer import TensorBoardWriter
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.errors import UserError

logger = logging.getLogger(__name__)

POLL_SECONDS = 1
TRAINER_TIMEOUT_SECONDS = 20  # stop if an unfinished run has no trainer for this long
_GIN_NAMES: dict[type, str] = {InferenceConfig: "Protocol", ResizeConfig: "Fit"}


def wait_for_run(run_directory: RunDirectory) -> None:
    """Waits for the trainer's first files, since a watcher may start before it."""
    for _ in _poll_while_training(run_directory):
        if run_directory.config_path.exists():
            return


def watch_checkpoints(run: TrainedRun, pairs: Sequence[Pair], split: str) -> list[dict[str, Any]]:
    """Scores checkpoints until training ends, and returns the stored and new scores by step."""
    run_directory = run.run_directory
    # File names, not paths, so that moving the data does not invalidate the stored scores.
    key = compute_evaluation_key(run.inference_config, [pair.image.name for pair in pairs])
    try:
        lock = FileLock(run_directory.path / ".watcher.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(
            f"Another watcher is scoring {run_directory.path}. Stop it first."
        ) from None
    with lock:
        metrics_log.truncate_lines(run_directory.evaluations_path)
        scores_by_step = {
            record["step"]: record
            for record in metrics_log.read_lines(run_directory.evaluations_path)
            if record["key"] == key
        }
        seen_steps = set(scores_by_step)
        label_watcher = LabelWatcher(pairs, run.reader)
        log_name = f"evaluate-{re.sub(r'[^A-Za-z0-9]+', '_', split)}-{key}"
        writer = TensorBoardWriter(run_directory.tensorboard_directory / log_name)
        for _ in _poll_while_training(run_directory):
            for step in sorted(set(run_directory.checkpoints.list_steps()) - seen_steps):
                seen_steps.add(step)
                if scores := try_score_checkpoint(run, pairs, step):
                    label_watcher.check_unchanged()
                    scores_by_step[step] = scores
                    writer.write_scores(step, scores)
                    metrics_log.append_line(
                        run_directory.evaluations_path, {"key": key, "split": split, **scores}
                    )
    return [scores_by_step[step] for step in sorted(scores_by_step)]


def compute_evaluation_key(inference_config: InferenceConfig, image_names: list[str]) -> str:
    """Returns the key under which evaluations.jsonl stores the scores of these settings and images."""
    text = f"({_format_setting(inference_config)}, {image_names!r})"
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _format_setting(value: Any) -> str:
    """Returns `repr(value)` with gin names for class names. Stored keys hash these and the fields."""
    if type(value) not in _GIN_NAMES:
        return repr(value)
    names = [field.name for field in dataclasses.fields(value)]
    arguments = ", ".join(f"{name}={_format_setting(getattr(value, name))}" for name in names)
    return f"{_GIN_NAMES[type(value)]}({arguments})"


def try_score_checkpoint(
    run: TrainedRun, pairs: Sequence[Pair], step: int
) -> dict[str, Any] | None:
    """Scores checkpoint `step`, or returns None if it is corrupt or the trainer has deleted it."""
    try:
        run.restore(step)
    except (UserError, FileNotFoundError) as error:
        is_deleted = step not in run.run_directory.checkpoints.list_steps()
        if not is_deleted and not isinstance(error, CorruptCheckpointError):
            raise
        logger.info(f"step {step}: skipped. {'It has been deleted.' if is_deleted else error}")
        return None
    scores = score_checkpoint(run, pairs).totals
    logger.info(
        f"step {step}: mIoU {scores['miou']:.2%}, pixel accuracy {scores['pixel_accuracy']:.2%}"
    )
    return scores


def _poll_while_training(run_directory: RunDirectory) -> Iterator[None]:
    """Yields every `POLL_SECONDS`, and once more after training has ended."""
    last_active_time = time.monotonic()
    while True:
        if run_directory.path.is_dir() and run_directory.is_training():
            last_active_time = time.monotonic()
            has_ended = False
        else:
            has_ended = (
                run_directory.finished_path.exists()
                or time.monotonic() - last_active_time > TRAINER_TIMEOUT_SECONDS
            )
        yield
        if has_ended:
            return
        time.sleep(POLL_SECONDS)
