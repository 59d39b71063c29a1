"""Validates and records the changes to a run's settings and inputs when it resumes."""

import dataclasses
import logging
from collections.abc import Mapping

import gin

from rlseg.configuration.gin_text import parse_settings
from rlseg.configuration.loading import UserBindings
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.runs.directory import RunDirectory
from rlseg.runs.metadata import RunMetadata
from rlseg.utils.errors import check_argument, format_list

logger = logging.getLogger(__name__)

# Paths may change because the metadata stores fingerprints of their contents.
_MUTABLE_SETTINGS = {
    *("MAX_STEPS", "MAX_MINUTES", "LOG_EVERY", "VALIDATE_EVERY", "CHECKPOINT_EVERY"),
    *("LEARNING_RATE", "POLICY_LR_RATIO", "BASE_LR_RATIO", "BACKBONE_LR_RATIO"),
    *(
        "PRECISION",
        "NUM_DEVICES",
        "DATA_DIR",
        "IMAGES",
        "MASKS",
        "WEIGHTS",
        "TEACHER",
        "UNLABELLED_DIR",
    ),
    *("MAX_EPOCHS", "LOG_EVERY_EPOCHS", "VALIDATE_EVERY_EPOCHS", "CHECKPOINT_EVERY_EPOCHS"),
    *("CLASSIFICATION_LR_RATIO", "PROFILE_STEPS"),
    *("DataSource.train_list", "DataSource.val_list", "DataSource.table"),
    *("Devices.timeout", "divide_cores.streams", "arithmetic.xla", "TrainingStream.prefetch"),
    *("TrainingStream.unreadable_share", "Loop.keep_checkpoints", "Loop.patience"),
    *("Board.histograms", "Protocol.boundary_width", "Ending.report"),
    *("SpotChecks.time_share", "SpotChecks.count"),
    "Protocol.window",
    "Protocol.most_pixels",
    *("FeatureCache.gigabytes", "FeatureCache.device_gigabytes", "TrainingStream.gigabytes"),
}
TRAINING_DATA = "the training data"
VALIDATION_DATA = "the validation data"
_BATCH_SHAPE_SETTINGS = {"BATCH_SIZE", "ACCUMULATE"}


def read_stored_defaults(
    run_directory: RunDirectory, user_bindings: UserBindings
) -> dict[str, str]:
    """Returns the stored value of each setting that neither the run's user nor this command bound.

    The run then resumes with its original values, even if a default or a shipped recipe has changed.
    """
    metadata = run_directory.read_metadata()
    stored = run_directory.read_settings()
    current = parse_settings(gin.config_str())
    # With different gin files, every setting that they bind counts as bound by the user.
    bound_names = (
        user_bindings.names if metadata.recipe in (None, user_bindings.recipe) else current
    )
    return {
        name: stored[name]
        for name in run_directory.read_default_names()
        if name in stored and name not in bound_names
    }


def open_for_training(
    run_directory: RunDirectory,
    metadata: RunMetadata,
    splits: SplitRecord,
    continuation_command: str,
) -> None:
    """Writes a new run's definition, or validates and records the changes to a resumed run.

    Args:
        run_directory: The locked run directory.
        metadata: The metadata for the current settings and inputs.
        splits: The split record to store.
        continuation_command: The command that starts a new run from this run's weights.

    Raises:
        UserError: If an immutable setting or a fingerprint has changed.
    """
    check_argument(
        run_directory.checkpoints.list_steps() or not run_directory.finished_path.exists(),
        f"{run_directory.path} is a finished run whose checkpoints are missing. Choose a new --run_dir.",
    )
    if run_directory.has_progress:
        previous = run_directory.read_metadata()
        changes = _validate_changes(run_directory, previous, metadata, continuation_command)
        step = max(run_directory.checkpoints.list_steps(), default=0)
        change_records = [{"step": step, "change": change} for change in changes.values()]
        defaults = [name for name in run_directory.read_default_names() if name not in changes]
        metadata = dataclasses.replace(
            metadata,
            changes=previous.changes + change_records,
            recipe=previous.recipe,
            defaults=defaults,
        )
        if changes:
            logger.info(
                f"Changed since the run began:{format_list([*changes.values()], len(changes))}"
            )
    run_directory.write(metadata, splits, gin.config_str())


def _validate_changes(
    run_directory: RunDirectory,
    previous: RunMetadata,
    current: RunMetadata,
    continuation_command: str,
) -> dict[str, str]:
    """Returns a description of each change by name, and raises if any is not allowed."""
    mutable_names = _MUTABLE_SETTINGS | (
        _BATCH_SHAPE_SETTINGS if previous.global_batch == current.global_batch else set()
    )
    old = run_directory.read_settings()
    new = parse_settings(gin.config_str())
    changes = _describe_differences(old, new)
    references = {f"%{name}" for name in mutable_names}
    rejected_changes = [
        change
        for name, change in changes.items()
        if name not in mutable_names and not references & {old.get(name), new.get(name)}
    ]
    input_changes = _describe_differences(previous.identity, current.identity)
    check_argument(
        rejected_changes
        or not input_changes
        or not input_changes.keys() <= {TRAINING_DATA, VALIDATION_DATA},
        f"The data has changed since {run_directory.path} began.{format_list([*input_changes.values()])}\n"
        f"To continue from that run's weights with this data, start a new run:\n  {continuation_command}",
    )
    check_argument(
        not rejected_changes and not input_changes,
        f"{run_directory.path} has other settings or data. To resume with the stored ones, pass "
        f"--gin_file {run_directory.config_path}; or start a new run with --run_dir."
        + format_list([*rejected_changes, *input_changes.values()], 30),
    )
    batches = [{"the global batch": str(metadata.global_batch)} for metadata in (previous, current)]
    return changes | _describe_differences(*batches)


def _describe_differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    return {
        name: f"{name}: {old.get(name, 'unset')} -> {new.get(name, 'unset')}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    }
