"""Compares the learned policy with fixed rules and a base head alone, at equal steps, over seeds.

Each variant is trained with its own rule, and its last checkpoint is scored on the validation split.
Each is an ordinary run under --output, so the same command resumes. Other flags are passed to train:

    python -m benchmarks.policies --output runs/policies --gin_file camvid.gin --gin_file fast.gin
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.measure import make_gin_flags, measure_subprocess
from rlseg.runs.metrics_log import read_lines

_FIXED_RULE_BINDING = "Model.policy_head=@FixedRule"
_SCORE_FUNCTIONS = {
    "random": "at_random",
    "confidence": "low_confidence",
    "margin": "low_margin",
    "entropy": "high_entropy",
    "class-weighted": "class_weighted",
}
_COMMON_VARIANTS = {"base alone": ["ROLLOUT_STEPS=0"], "learned": []}
# With fast.gin, every rule has the same refinement budget.
REFINEMENT_VARIANTS = _COMMON_VARIANTS | {
    "nowhere": [_FIXED_RULE_BINDING, "LOOK_SHARE=0"],
    "everywhere": [_FIXED_RULE_BINDING, "LOOK_SHARE=1"],
    **{
        name: [_FIXED_RULE_BINDING, f"FixedRule.score=@{score}"]
        for name, score in _SCORE_FUNCTIONS.items()
    },
}
PAPER_VARIANTS = _COMMON_VARIANTS | {
    "adopt nothing": [_FIXED_RULE_BINDING, "FixedRule.threshold=-1"],
    "adopt everything": [_FIXED_RULE_BINDING, "FixedRule.threshold=1"],
    **{
        f"{name} {threshold}": [
            _FIXED_RULE_BINDING,
            f"FixedRule.score=@{score}",
            f"FixedRule.threshold={threshold}",
        ]
        for name, score in _SCORE_FUNCTIONS.items()
        for threshold in (0.25, 0.5, 0.75)
    },
}


def train_and_score(run: Path, flags: list[str], bindings: list[str]) -> float:
    """Returns the final validation mIoU in percent, training the run first if it is unfinished."""
    if not (run / "finished").exists():
        measure_subprocess("rlseg.train", *make_gin_flags(*bindings), *flags, "--run_dir", run)
    return 100 * read_lines(run / "metrics.jsonl")[-1]["miou"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--paper", action="store_true", help="the gin files train the paper's heads"
    )
    parser.add_argument("--variants", nargs="+", help="default: all")
    options, flags = parser.parse_known_args()
    variants = PAPER_VARIANTS if options.paper else REFINEMENT_VARIANTS
    shared_bindings = [
        f"MAX_STEPS={options.steps}",
        "MAX_MINUTES=None",
        f"VALIDATE_EVERY={options.steps}",
    ]
    if not options.paper:
        shared_bindings += ["SpotChecks.time_share=0"]
        shared_bindings += ["import benchmarks.shared_features", "Model.backbone=@SharedDINOv2"]
        shared_bindings += [f"SharedDINOv2.folder={(options.output / 'features').as_posix()!r}"]
    for name in options.variants or variants:
        scores = [
            train_and_score(
                options.output / f"{name.replace(' ', '_')}-{options.steps}-{seed}",
                flags,
                [*shared_bindings, *variants[name], f"SEED={seed}"],
            )
            for seed in range(options.seeds)
        ]
        seed_scores = ", ".join(f"{value:.2f}" for value in scores)
        print(f"{name:20} mIoU {statistics.fmean(scores):.2f} ({seed_scores})", flush=True)


if __name__ == "__main__":
    main()
