"""Starts or resumes a run, and trains it until it finishes or is interrupted."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import gin
import msgspec
import tensorflow as tf

from rlseg.configuration import gin_text, loading
from rlseg.configuration.defaults import bind_defaults, report_setting_type_errors
from rlseg.configuration.gin_state import acquire_global_bindings
from rlseg.runs.checkpoints import TrainState
from rlseg.runs.directory import RunDirectory
from rlseg.runs.migrations.sample_readers import restore_reader
from rlseg.runs.resuming import open_for_training, read_stored_defaults
from rlseg.runs.saved_run import find_run_directory
from rlseg.training.builder import ResumeState, RunBuilder
from rlseg.training.cores import divide_cores
from rlseg.training.devices import LOST_WORKER_ERRORS, Devices
from rlseg.training.options import TrainOptions
from rlseg.training.train_step import TrainStep
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.logging import log_to_file
from rlseg.utils.shell import quote_argument

logger = logging.getLogger(__name__)


def train(options: TrainOptions, owns_process: bool = False) -> None:
    """Trains to the run's limit.

    Args:
        options: The flags of the `train` command.
        owns_process: Whether irreversible, process-wide TensorFlow settings may be changed.

    Raises:
        TrainingInterrupted: If a signal stops the run first.
    """
    with acquire_global_bindings(), report_setting_type_errors():
        user_bindings = options.configure()
        if owns_process:
            divide_cores()
        devices = Devices()
        try:
            _train(options, user_bindings, devices)
        except tf.errors.ResourceExhaustedError:
            raise UserError(
                "Out of memory, or of disk space. For memory, lower BATCH_SIZE (and raise ACCUMULATE "
                "to keep the global batch) or CROP_SIZE; in validation, set Protocol.window."
            ) from None
        except LOST_WORKER_ERRORS as error:
            if devices.worker_count == 1:
                raise
            cause = error.message.strip().splitlines()[-1][:200]
            raise UserError(
                f"Lost another worker ({cause}). Restart all workers to resume."
            ) from None


def _train(options: TrainOptions, user_bindings: loading.UserBindings, devices: Devices) -> None:
    run_directory = RunDirectory(options.run_path)
    _check_not_source_run(run_directory)
    with contextlib.ExitStack() as stack:
        if devices.is_chief:
            stack.enter_context(run_directory.acquire_lock())
        resume_state = _read_resume_state(run_directory, options, user_bindings, devices)
        bind_defaults(resume_state.defaults if resume_state else {})
        builder = RunBuilder(devices, resume_state, user_bindings.names)
        trainer, metadata = builder.build_trainer(run_directory)
        check_argument(
            devices.broadcast_value(metadata.identity) == metadata.identity,
            "This worker's data or weights differ from the chief's. Use identical inputs.",
        )
        if devices.is_chief:
            defaults = [
                name
                for name in gin_text.parse_settings(gin.config_str())
                if name not in user_bindings.names
            ]
            metadata = dataclasses.replace(metadata, recipe=user_bindings.recipe, defaults=defaults)
            open_for_training(
                run_directory, metadata, builder.split_record, options.format_continuation_command()
            )
            stack.enter_context(log_to_file(run_directory.log_path))
            logger.info(
                f"To watch: tensorboard --logdir {quote_argument(run_directory.tensorboard_directory)}"
            )
        state = _restore_state(run_directory, trainer.step, devices)
        if devices.is_chief:
            run_directory.finished_path.unlink(missing_ok=True)
        trainer.run(state)
        if not state.step:
            logger.info(
                f"{run_directory.path} has not trained, as its limit is 0. Raise the limit to start it."
            )
            return
        if devices.is_chief:
            run_directory.finished_path.touch()
        logger.info(
            f"{run_directory.path} is finished at step {state.step}. Raise the limit to continue it."
        )


def _check_not_source_run(run_directory: RunDirectory) -> None:
    for name in ("WEIGHTS", "TEACHER"):
        source = loading.get_macro(name) and find_run_directory(Path(loading.get_macro(name)))
        check_argument(
            not source or source.resolve() != run_directory.path.resolve(),
            f"{run_directory.path} is the source run of --{name.lower()}. Choose another --run_dir.",
        )


def _read_resume_state(
    run_directory: RunDirectory,
    options: TrainOptions,
    user_bindings: loading.UserBindings,
    devices: Devices,
) -> ResumeState | None:
    """Reads the stored state on the chief and broadcasts it, so workers need no shared disk."""
    resume_state = None
    if devices.is_chief and run_directory.has_progress:
        metadata = run_directory.read_metadata()
        has_classifier = bool(metadata.spec and metadata.spec.classes)
        defaults = read_stored_defaults(run_directory, user_bindings)
        resume_state = ResumeState(
            metadata.reading,
            run_directory.read_splits(),
            defaults,
            has_classifier,
            options.format_continuation_command(),
        )
    if devices.worker_count == 1:
        return resume_state
    resume_state = msgspec.convert(
        devices.broadcast_value(msgspec.to_builtins(resume_state)), ResumeState | None
    )
    return (
        dataclasses.replace(resume_state, reader=restore_reader(resume_state.reader))
        if resume_state
        else None
    )


def _restore_state(run_directory: RunDirectory, step: TrainStep, devices: Devices) -> TrainState:
    checkpoint = devices.is_chief and run_directory.checkpoints.restore_latest(step.model.variables)
    state, arrays = checkpoint or (None, {})
    state_fields = devices.broadcast_value(state and dataclasses.asdict(state))
    if state_fields is None:
        return TrainState()
    for name, variable in step.variables.items():
        # A head that was frozen until now has no optimizer state to restore.
        array = arrays[name] if name in arrays else variable.numpy()
        variable.assign(devices.broadcast_array(array))
    logger.info(f"Resuming {run_directory.path} from step {state_fields['step']}.")
    return TrainState(**state_fields)
