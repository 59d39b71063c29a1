"""Checkpoints: one .npz file each, with every array by name and the training state as JSON.

The zip format's checksums detect corruption, and each file is written atomically.
"""

import contextlib
import dataclasses
import io
import json
import logging
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import atomic_write

logger = logging.getLogger(__name__)

_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, lzma.LZMAError


@dataclass
class TrainState:
    """The training progress that a checkpoint stores.

    Attributes:
        step: The number of updates applied.
        examples: The position in the training stream.
        seconds: The elapsed training time.
        loss_scale: The float16 loss scale, or 1.
    """

    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    loss_scale: float = 1.0


class CorruptCheckpointError(UserError):
    """Reports a checkpoint that is unreadable, fails a checksum or lacks an array."""


class CheckpointManager:
    """Saves, reads and prunes the checkpoints in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:08}.npz"

    def list_steps(self) -> list[int]:
        numbers = (path.stem.removeprefix("step-") for path in self.directory.glob("step-*.npz"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save(self, state: TrainState, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes the checkpoint of `state.step` unless it exists, so a reader's file is never replaced."""
        if self.get_path(state.step).exists():
            return
        for name, array in arrays.items():
            check_argument(np.isfinite(array).all(), f"{name} has overflowed. Lower LEARNING_RATE.")
        state_bytes = np.frombuffer(
            json.dumps(dataclasses.asdict(state) | {"arrays": [*arrays]}).encode(), np.uint8
        )
        try:
            with (
                atomic_write(self.get_path(state.step)) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                np.savez(file, allow_pickle=False, state=state_bytes, **arrays)
        except OSError as error:
            raise UserError(
                f"Could not write {self.get_path(state.step)}: {error.strerror}. Earlier checkpoints "
                "are intact. Free disk space, then rerun the command to resume."
            ) from None

    def prune(self, keep_count: int, best_step: int | None) -> None:
        """Deletes all checkpoints except the latest `keep_count` and that of `best_step`."""
        for step in set(self.list_steps()[:-keep_count]) - {best_step}:
            with contextlib.suppress(PermissionError):  # open on Windows; the next call retries
                self.get_path(step).unlink()

    def read_state(self, step: int) -> TrainState:
        with self._open_archive(step) as archive:
            return msgspec.json.decode(_read_array(archive, "state").tobytes(), type=TrainState)

    def read_arrays(
        self, step: int, include_training_arrays: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns the arrays by name. The training arrays are optimizer state and adapters."""
        skipped_prefixes = (
            ("state",) if include_training_arrays else ("state", "optimizer/", "adapter/")
        )
        with self._open_archive(step) as archive:
            return {
                name: _read_array(archive, name)
                for name in _list_array_names(archive)
                if not name.startswith(skipped_prefixes)
            }

    def restore_latest(
        self, required_names: Iterable[str] = ()
    ) -> tuple[TrainState, dict[str, np.ndarray]] | None:
        """Reads the latest valid checkpoint, and renames newer ones to `*.damaged`.

        Args:
            required_names: The arrays that a valid checkpoint must contain.

        Returns:
            The state and the arrays by name, or None if there are no checkpoints.

        Raises:
            UserError: If every checkpoint is corrupt.
        """
        corrupt_paths: list[Path] = []
        for step in reversed(self.list_steps()):
            try:
                checkpoint = (
                    self.read_state(step),
                    self.read_arrays(step, include_training_arrays=True),
                )
                if missing := set(required_names) - checkpoint[1].keys():
                    raise CorruptCheckpointError(
                        f"{self.get_path(step)} is damaged: it lacks {min(missing)}."
                    )
            except CorruptCheckpointError as error:
                logger.info(f"{error} Trying the previous checkpoint.")
                corrupt_paths.append(self.get_path(step))
                continue
            for path in corrupt_paths:
                path.replace(path.with_suffix(".damaged"))
            return checkpoint
        check_argument(
            not corrupt_paths,
            f"Every checkpoint in {self.directory} is damaged. Choose a new --run_dir.",
        )
        return None

    @contextlib.contextmanager
    def _open_archive(self, step: int) -> Iterator[zipfile.ZipFile]:
        with self.get_path(step).open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    _check_central_directory(archive, file)
                    yield archive
            except (*_ZIP_ERRORS, OSError, ValueError, KeyError, EOFError, RuntimeError) as error:
                raise CorruptCheckpointError(
                    f"{self.get_path(step)} is damaged ({error})."
                ) from None


def _check_central_directory(archive: zipfile.ZipFile, file: BinaryIO) -> None:
    """Checks the list of a zip file's members, which no checksum covers."""
    members = archive.infolist()
    file_size = file.seek(0, os.SEEK_END)
    if any(member.compress_size > file_size for member in members):
        raise ValueError("an array is larger than the file")
    file.seek(-12, os.SEEK_END)  # the member count, in the end-of-central-directory record
    member_count = int.from_bytes(file.read(2), "little")
    # Checkpoints of format 1 have that count, but no list of names.
    names = set(_list_array_names(archive))
    expected_names = json.loads(_read_array(archive, "state").tobytes()).get("arrays", names)
    if member_count != len(names) or {*expected_names, "state"} != names:
        raise ValueError("it lacks some of the arrays that it was saved with")


def _list_array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist()]


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Read all bytes first, so that the checksum is verified before the header is parsed.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")))
