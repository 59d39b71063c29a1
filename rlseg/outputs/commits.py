"""Commits each image's files together with the summary files that describe them."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from rlseg.utils.errors import UserError
from rlseg.utils.output_directory import CommitError, OutputDirectory, Transaction

logger = logging.getLogger(__name__)

# The minimum time between commits, as a multiple of the time that rewriting the summaries took.
# It bounds the rewrites to a fixed fraction of the run time, however large the summaries grow.
COMMIT_INTERVAL_FACTOR = 10

Summary = TypeVar("Summary")


class StagedResult(NamedTuple):
    """One input's staged files."""

    input_path: Path
    transaction: Transaction


class BatchCommitter(Generic[Summary]):
    """Accumulates staged results, and commits them in batches. It is not thread-safe.

    Args:
        output: The directory to commit to.
        stage_summaries: Stages the summary files, updated with the entries of one batch.
    """

    def __init__(
        self,
        output: OutputDirectory,
        stage_summaries: Callable[[Transaction, Sequence[Summary]], None],
    ) -> None:
        self.committed_count = 0
        self.failed_paths: list[Path] = []
        self._output = output
        self._stage_summaries = stage_summaries
        self._pending: dict[StagedResult, Summary] = {}
        self._next_commit_time = time.monotonic()
        self._is_blocked = False

    def add(self, result: StagedResult, summary: Summary) -> None:
        """Queues a result with its summary entry, and commits the queue if that is due."""
        self._pending[result] = summary
        if time.monotonic() < self._next_commit_time:
            return
        try:
            self._commit_pending(is_final=False)
        except CommitError as error:
            # Windows cannot replace a table while a spreadsheet has it open.
            if not self._is_blocked:
                logger.error(f"Warning: {error} New results stay staged until then.")
            self._is_blocked = True

    def report_failure(self, result: StagedResult, error: Exception) -> None:
        is_expected = isinstance(error, UserError)
        logger.error(
            f"Error: {error if is_expected else f'{result.input_path} failed ({error!r}).'}"
        )
        self.failed_paths.append(result.input_path)
        result.transaction.discard()

    def finish(self) -> None:
        """Commits the queue. If a summary file cannot be replaced, the next command commits it."""
        self._commit_pending(is_final=True)

    def _commit_pending(self, *, is_final: bool) -> None:
        while self._pending:
            start_time = time.monotonic()
            summaries = self._output.begin_transaction()
            self._stage_summaries(summaries, list(self._pending.values()))
            interval = COMMIT_INTERVAL_FACTOR * (time.monotonic() - start_time)
            transactions = [summaries, *(result.transaction for result in self._pending)]
            try:
                self._output.commit(*transactions)
            except CommitError as error:
                if is_final and error.path in summaries.changes:
                    self._output.defer(*transactions)
                    raise UserError(
                        f"{error} The results of {len(self._pending):,} images are staged, and "
                        f"the next command that writes to {self._output.path} commits them."
                    ) from error
                summaries.discard()
                if error.path in summaries.changes:
                    raise
                result = next(
                    item for item in self._pending if error.path in item.transaction.changes
                )
                del self._pending[result]
                self.report_failure(result, error)
            else:
                self.committed_count += len(self._pending)
                self._pending.clear()
            finally:
                self._next_commit_time = time.monotonic() + interval
