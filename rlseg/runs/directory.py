"""The run directory: its files, its best checkpoint and its trainer lock."""

import ast
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from rlseg.configuration import gin_text
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.runs.checkpoints import CheckpointManager
from rlseg.runs.metadata import RunMetadata, read_metadata, read_run_json, write_metadata
from rlseg.runs.metrics_log import read_lines
from rlseg.runs.migrations import settings, split_records
from rlseg.runs.migrations.sample_readers import restore_reader
from rlseg.runs.migrations.split_records import StoredSplitRecord
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import read_text, write_json, write_text

_HEADER = "# Every setting of this run, defaults too. Alone, this file repeats the run.\n"


class RunDirectory:
    """The paths of one run's files, and the methods that read and write them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_path = self.path / "config.gin"
        self.metadata_path = self.path / "run.json"
        self.splits_path = self.path / "splits.json"
        self.log_path = self.path / "log.txt"
        self.metrics_path = self.path / "metrics.jsonl"
        self.evaluations_path = self.path / "evaluations.jsonl"
        self.reports_directory = self.path / "reports"
        self.tensorboard_directory = self.path / "tensorboard"
        self.checkpoints = CheckpointManager(self.path / "checkpoints")
        self.finished_path = self.path / "finished"  # created when the run reaches its limit
        self._lock_path = self.path / ".lock"

    @property
    def has_progress(self) -> bool:
        """Whether the run has a checkpoint or logged metrics."""
        return bool(
            self.checkpoints.list_steps()
            or (self.metrics_path.exists() and self.metrics_path.stat().st_size)
        )

    def read_validations(self) -> list[dict[str, Any]]:
        return [line for line in read_lines(self.metrics_path) if line["split"] == "val"]

    def find_best_step(self) -> int | None:
        """Returns the checkpoint step with the highest validation mIoU, or None if none has one."""
        steps = self.checkpoints.list_steps()
        scores = {
            line["step"]: line["miou"] for line in self.read_validations() if line["step"] in steps
        }
        return max(scores, key=scores.__getitem__, default=None)

    def resolve_step(self, checkpoint: str | int) -> int:
        """Returns the step for "best", "latest" or a number. Without validation, best is latest."""
        steps = self.checkpoints.list_steps()
        check_argument(steps, f"{self.checkpoints.directory} contains no checkpoint yet.")
        if checkpoint in ("best", "latest"):
            best_step = self.find_best_step() if checkpoint == "best" else None
            return steps[-1] if best_step is None else best_step
        check_argument(
            str(checkpoint).isdecimal() and int(checkpoint) in steps,
            f"There is no checkpoint {checkpoint}. Choose best, latest, or one of the steps {steps}.",
        )
        return int(checkpoint)

    def read_metadata(self) -> RunMetadata:
        metadata = read_metadata(self.metadata_path)
        return dataclasses.replace(metadata, reading=restore_reader(metadata.reading))

    def read_settings(self) -> dict[str, str]:
        check_argument(
            self.config_path.is_file(),
            f"{self.config_path} is missing, so the run cannot be rebuilt.",
        )
        text = settings.read_stored_config(self.config_path) or read_text(self.config_path)
        return gin_text.read_settings(text, self.config_path)

    def read_default_names(self) -> list[str]:
        """Returns the names of the settings that the run's user did not bind."""
        return [*self.read_metadata().defaults, *settings.list_unbound_settings(self.config_path)]

    def read_hparams(self) -> dict[str, bool | float | str]:
        """Returns the macros, and every other setting that the user bound."""
        default_names = set(self.read_default_names())
        hparams: dict[str, bool | float | str] = {}
        for name, text in self.read_settings().items():
            if name.isupper() or name not in default_names:
                hparams[name] = text
                with contextlib.suppress(ValueError, SyntaxError):  # a reference stays text
                    if isinstance(value := ast.literal_eval(text), int | float | str):
                        hparams[name] = value
        return hparams

    def read_splits(self, descendants: Sequence[Path] = ()) -> StoredSplitRecord:
        """Returns the images that the run trained on and held out.

        Args:
            descendants: The runs whose ancestry is being read, which ends a cycle.
        """
        stored = (
            read_run_json(self.splits_path, dict[str, Any]) if self.splits_path.exists() else {}
        )
        record = read_run_json(self.splits_path, StoredSplitRecord) if stored else None
        if record and split_records.is_current_format(stored):
            return record
        lineage = [*descendants, self.path.resolve()]

        def read_ancestor(path: Path) -> SplitRecord | None:
            ancestor = RunDirectory(path)
            is_readable = ancestor.splits_path.is_file() and path.resolve() not in lineage
            return ancestor.read_splits(lineage) if is_readable else None

        return split_records.migrate_record(
            record, self.read_settings(), self.read_metadata().identity, read_ancestor
        )

    def write(self, metadata: RunMetadata, splits: SplitRecord, config: str) -> None:
        """Writes the run's definition, in an order that keeps it readable after a kill."""
        if not self.metadata_path.exists():
            write_metadata(self.metadata_path, metadata)  # marks the directory as an rlseg run
        write_json(self.splits_path, msgspec.to_builtins(splits))
        write_text(self.config_path, _HEADER + config)
        write_metadata(self.metadata_path, metadata)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Excludes other trainers. The operating system releases the lock if the process dies.

        Raises:
            UserError: If the directory is locked, or contains another program's files.
        """
        check_argument(
            not self.path.is_file(), f"--run_dir {self.path} is a file. Choose a directory."
        )
        run_paths = (
            self.config_path,
            self.splits_path,
            self.log_path,
            self.metrics_path,
            self.finished_path,
            self.tensorboard_directory,
        )
        if self.metadata_path.exists():
            try:
                self.read_metadata()
            except UserError as error:
                raise UserError(f"{error} Choose another --run_dir.") from None
        else:
            check_argument(
                not any(path.exists() for path in (*run_paths, self.checkpoints.directory)),
                f"{self.path} contains another program's run. Choose another --run_dir.",
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # The timeout covers `is_training`, which briefly holds the lock.
            lock = FileLock(self._lock_path).acquire(timeout=2)
        except Timeout:
            raise UserError(
                f"Another trainer is using {self.path}. Stop it, or choose another --run_dir."
            ) from None
        with lock:
            for temporary_path in self.checkpoints.directory.glob(".*.partial"):
                temporary_path.unlink()
            yield

    def is_training(self) -> bool:
        """Returns whether a trainer holds the lock."""
        try:
            with FileLock(self._lock_path, timeout=0):
                return False
        except Timeout:
            return True
