"""All commands write their outputs through this module: locked, staged, then renamed.

A commit writes a journal, moves every old file away, and then moves every new file in, so old and
new files are never visible together. An exception rolls it back. After a kill, the next command
completes it from the journal.
"""

import contextlib
import errno
import json
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import atomic_write
from rlseg.utils.output_manifest import FileRecord, OutputManifest, hash_contents

logger = logging.getLogger(__name__)

LOCK_NAME = ".rlseg-lock"
STAGING_NAME = ".rlseg-staging"


class CommitError(UserError):
    """Reports that `path` could not be replaced."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot write {path}: {reason}")
        self.path = path


class Transaction:
    """A set of staged writes and removals that take effect together in `OutputDirectory.commit`."""

    def __init__(self, staging_directory: Path) -> None:
        self._staging_directory = staging_directory
        self.changes: dict[Path, Path | None] = {}  # target to staged file; None removes the target
        self.records: list[FileRecord] = []

    @contextlib.contextmanager
    def stage(self, path: Path, source: str = "") -> Iterator[Path]:
        """Yields a temporary path for the new contents of `path`, which derive from `source`."""
        staged_path = self._staging_directory / uuid.uuid4().hex
        self.changes[path] = staged_path
        yield staged_path
        with staged_path.open("rb+") as file:
            os.fsync(file.fileno())
        self.records.append(FileRecord(path, hash_contents(staged_path), source))

    def write(self, path: Path, data: bytes, source: str = "") -> None:
        with self.stage(path, source) as staged_path:
            staged_path.write_bytes(data)

    def remove(self, path: Path) -> None:
        """Schedules the removal of `path`, unless this transaction writes it."""
        self.changes.setdefault(path, None)

    def discard(self) -> None:
        """Deletes the staged files."""
        for staged_path in filter(None, self.changes.values()):
            staged_path.unlink(missing_ok=True)


class OutputDirectory:
    """A locked directory, from `open_output_directory`. One thread at a time may commit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = OutputManifest(path)
        self._staging_directory = path / STAGING_NAME
        self._journal_path = self._staging_directory / "journal.json"
        # Keeps the cleanup after Ctrl-C from deleting the backups of another thread's commit.
        self._commit_lock = threading.Lock()

    def begin_transaction(self) -> Transaction:
        self._staging_directory.mkdir(exist_ok=True)
        return Transaction(self._staging_directory)

    def commit(self, *transactions: Transaction) -> None:
        """Applies all of `transactions`, or none. They can be committed again after a failure.

        Raises:
            CommitError: A target is not an unmodified output, or cannot be renamed.
        """
        changes = [change for transaction in transactions for change in transaction.changes.items()]
        for path, _ in changes:
            if not self.manifest.is_replaceable(path):
                raise CommitError(path, "another program has created or modified it.")
        with self._commit_lock:
            self.defer(*transactions)
            self._apply_changes(changes, keep_journal_on_error=False)

    def defer(self, *transactions: Transaction) -> None:
        """Journals `transactions`, so that the next command that opens the directory commits them."""
        self.manifest.append(record for each in transactions for record in each.records)
        entries = [
            (path.relative_to(self.path).as_posix(), staged_path and staged_path.name)
            for transaction in transactions
            for path, staged_path in transaction.changes.items()
        ]
        with atomic_write(self._journal_path) as temporary_path:
            temporary_path.write_text(json.dumps(entries), encoding="ascii")

    def _recover(self) -> None:
        """Completes a journaled commit, except for the targets that were modified since."""
        if self._journal_path.exists():
            remaining = []
            for name, staged_name in json.loads(self._journal_path.read_bytes()):
                path = self.path / name
                staged_path = self._staging_directory / staged_name if staged_name else None
                if staged_path and not staged_path.exists():
                    continue
                if self.manifest.is_replaceable(path):
                    remaining.append((path, staged_path))
                else:
                    logger.info(
                        f"{path} was modified after an interrupted command, so it is not updated."
                    )
            self._apply_changes(remaining, keep_journal_on_error=True)
        self._remove_staging_directory()

    def _apply_changes(
        self, changes: list[tuple[Path, Path | None]], *, keep_journal_on_error: bool
    ) -> None:
        backups = {
            path: self._staging_directory / uuid.uuid4().hex for path, _ in changes if path.exists()
        }
        moves = [(path, path, backup) for path, backup in backups.items()]
        moves += [(path, staged_path, path) for path, staged_path in changes if staged_path]
        started_moves = []
        try:
            for path, source, destination in moves:
                started_moves.append((source, destination))
                try:
                    _move_file(source, destination)
                except OSError as error:
                    advice = "Close it if it is open in another program."
                    raise CommitError(path, f"{error.strerror or error}. {advice}") from error
        except BaseException:
            for source, destination in reversed(started_moves):
                if not source.exists() and destination.exists():
                    _move_file(destination, source)
            if not keep_journal_on_error:
                self._journal_path.unlink()
            raise
        self._journal_path.unlink()
        for path, backup in backups.items():
            with contextlib.suppress(OSError):  # rmdir fails unless a removal emptied the directory
                backup.unlink()
                if not path.exists():
                    path.parent.rmdir()

    def _remove_staging_directory(self) -> None:
        with self._commit_lock:
            if not self._journal_path.exists():
                shutil.rmtree(self._staging_directory, ignore_errors=True)


@contextlib.contextmanager
def open_output_directory(
    path: Path, validate: Callable[[OutputManifest], object] = lambda manifest: None
) -> Iterator[OutputDirectory]:
    """Creates and locks a directory, and recovers from an interrupted command.

    Args:
        path: The directory. If another command holds its lock, this waits for it.
        validate: Raises if the directory must not be written to. It runs under the lock, and
            also before the lock file is created, so that a rejected directory gets no new file.
    """
    check_argument(path.is_dir() or not path.exists(), f"{path} is a file. Choose a directory.")
    if not (path / LOCK_NAME).exists():
        validate(OutputManifest(path))
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / LOCK_NAME)
    try:
        acquired_lock = lock.acquire(timeout=0)
    except Timeout:
        logger.info(f"Waiting for another rlseg command to finish writing to {path}.")
        acquired_lock = lock.acquire()
    with acquired_lock:
        output = OutputDirectory(path)
        output._recover()
        validate(output.manifest)
        try:
            yield output
        finally:
            output._remove_staging_directory()


def _move_file(source: Path, destination: Path) -> None:
    """Renames a file to an unused path, which a symbolic link can put on another file system."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(destination):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic_write(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
        source.unlink()
