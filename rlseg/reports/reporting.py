"""Evaluates one run or compares several, and writes the report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlseg.data.pairs import Pair, escape_non_utf8
from rlseg.evaluation import scoring, watcher
from rlseg.evaluation.evaluator import Evaluator, Observer
from rlseg.reports import pages, tables
from rlseg.reports.report_files import validate_report_path, write_report
from rlseg.runs.directory import RunDirectory
from rlseg.runs.trained_run import RunModel, TrainedRun
from rlseg.utils.errors import check_argument

logger = logging.getLogger(__name__)

Report = dict[str, Any]


def evaluate_run(
    run: TrainedRun, data_dir: str | Path | None, split: str | Path, output: Path | None
) -> Report:
    """Returns the report for the run's restored checkpoint. Writes files only if `output` is set."""
    if output:
        validate_report_path(output)
    pairs = run.pairs(str(split), str(Path(data_dir).expanduser().resolve()) if data_dir else None)
    report, evaluation = build_report(run, pairs, Path(split).stem)
    if output:
        write_run_report(run, report, evaluation, output)
    return report


def evaluate_run_directories(
    run_dirs: Sequence[Path],
    *,
    gin_params: Sequence[str],
    checkpoint: str,
    watch: bool,
    data_dir: str | None,
    split: str,
    output: Path | None,
) -> None:
    """Prints and writes the report for one run directory, or the comparison of several.

    Args:
        run_dirs: The runs, which are scored on the images that their splits have in common.
        gin_params: Bindings that override each run's configuration.
        checkpoint: The checkpoint to score, or "all" to score each and report the best.
        watch: Whether to score checkpoints as they appear, until training ends.
        data_dir: The dataset, or None for each run's training dataset.
        split: A split's name, or the path of a list file.
        output: The JSON path, or None for a file in the first run's reports directory.
    """
    check_argument(
        len(run_dirs) == 1 or not watch,
        f"--watch requires exactly one --run_dir, not {len(run_dirs)}.",
    )
    if output:
        validate_report_path(output)
    if watch:
        watcher.wait_for_run(RunDirectory(run_dirs[0]))
    runs = [TrainedRun(run_dir, gin_params) for run_dir in run_dirs]
    split_name = Path(split).stem
    reports = []
    for run, pairs in zip(runs, _find_common_pairs(runs, split, data_dir), strict=True):
        checkpoint_entries = {}
        if watch or checkpoint == "all":
            checkpoint_entries["checkpoints"] = _restore_best_checkpoint(
                run, pairs, split_name, watch
            )
        else:
            run.restore(checkpoint)
        report, evaluation = build_report(run, pairs, split_name)
        reports.append(report | checkpoint_entries)
    if len(runs) == 1:
        logger.info(f"\nStep {run.step} on {len(pairs):,} images of {split_name}")
        for build_rows in (
            tables.build_class_score_rows,
            tables.build_step_rows,
            tables.build_summary_rows,
        ):
            logger.info("\n" + tables.format_table(build_rows(report)))
        write_run_report(run, reports[0], evaluation, output)
    else:
        logger.info(f"\n{len(runs)} runs on the same {len(pairs):,} images of {split_name}\n")
        logger.info(tables.format_table(tables.build_comparison_rows(reports)))
        page = pages.render_comparison_page(runs, reports)
        output = output or runs[0].run_directory.reports_directory / f"{split_name}-comparison.json"
        write_report(output, {"runs": reports}, page)


def build_report(
    run: RunModel,
    pairs: Sequence[Pair],
    split: str,
    evaluator: Evaluator | None = None,
    observers: Sequence[Observer] = (),
) -> tuple[Report, scoring.Evaluation]:
    """Scores `pairs`, and returns the JSON report with the evaluation that it is built from."""
    evaluation = scoring.score_checkpoint(run, pairs, evaluator, observers)
    report = {
        "run": escape_non_utf8(str(run.run_directory.path)),
        "split": escape_non_utf8(split),
        **evaluation.totals,
    }
    report["milliseconds_by_step"] = scoring.measure_latency_by_step(run, pairs[-1])
    return report | evaluation.details, evaluation


def write_run_report(
    run: RunModel, report: Report, evaluation: scoring.Evaluation, output: Path | None = None
) -> None:
    output = output or run.run_directory.reports_directory / f"{report['split']}-{run.step}.json"
    write_report(output, report, pages.render_run_page(run, report, evaluation))


def _find_common_pairs(
    runs: Sequence[TrainedRun], split: str, data_dir: str | None
) -> list[list[Pair]]:
    """Returns each run's pairs that are in `split` of every run, so that no run trained on one."""
    pairs_by_run = [run.pairs(split, data_dir) for run in runs]
    common_keys = set.intersection(*(set(map(_get_image_key, pairs)) for pairs in pairs_by_run))
    check_argument(
        common_keys,
        f"The runs have no image of split {split} in common. Pass --data_dir, or a list file as --split.",
    )
    return [
        [pair for pair in pairs if _get_image_key(pair) in common_keys] for pairs in pairs_by_run
    ]


def _get_image_key(pair: Pair) -> tuple[Path, int | None]:
    return pair.image.resolve(), pair.page


def _restore_best_checkpoint(
    run: TrainedRun, pairs: Sequence[Pair], split: str, watch: bool
) -> list[Report]:
    """Scores every checkpoint, restores the best, and returns all scores."""
    checkpoints = run.run_directory.checkpoints
    if watch:
        all_scores = watcher.watch_checkpoints(run, pairs, split)
    else:
        all_scores = [
            scores
            for step in checkpoints.list_steps()
            if (scores := watcher.try_score_checkpoint(run, pairs, step))
        ]
    restorable = [scores for scores in all_scores if scores["step"] in checkpoints.list_steps()]
    check_argument(restorable, f"{checkpoints.directory} contains no checkpoint to score.")
    run.restore(max(restorable, key=lambda scores: scores["miou"])["step"])
    return all_scores
