"""Compares training on the images that `suggest` selects with training on random images.

The training split's labels simulate an annotator. Every run is scored on every second validation
image. Each is an ordinary run under --output, so the same command resumes. Other flags are passed
to train:

    python -m benchmarks.suggestions --output runs/suggestions --data_dir datasets/CamVid \\
        --images {}  --masks {}annot --gin_param DataSource.table=camvid \\
        --gin_param DataSource.encoding=index --gin_param DataSource.ignore=[11]
"""

import argparse
import statistics
from pathlib import Path

import numpy as np

from benchmarks.measure import make_gin_flags, measure_subprocess
from rlseg.runs.metrics_log import read_lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--images", default="images/{}", help="a split's directory of images")
    parser.add_argument("--masks", default="masks/{}", help="a split's directory of PNG masks")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--draws", type=int, default=3)
    options, flags = parser.parse_known_args()
    root = options.data_dir.resolve()
    count = options.count
    candidates = sorted((root / options.images.format("train")).iterdir())
    val_images = sorted((root / options.images.format("val")).iterdir())

    def train_and_score(name: str, images: list[Path]) -> float:
        data_directory = options.output / name / "data"
        run_directory = options.output / name / "run"
        data_directory.mkdir(parents=True, exist_ok=True)
        for split, split_images in (("train", sorted(images)), ("val", val_images[::2])):
            mask_directory = root / options.masks.format(split)
            lines = (f"{image} {mask_directory / image.stem}.png\n" for image in split_images)
            (data_directory / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
        if not (run_directory / "finished").exists():
            limit_flags = make_gin_flags(f"MAX_STEPS={options.steps}", "MAX_MINUTES=None")
            path_flags = "--data_dir", data_directory, "--run_dir", run_directory
            measure_subprocess(
                "rlseg.train", "--gin_file", "custom.gin", *path_flags, *limit_flags, *flags
            )
        return 100 * read_lines(run_directory / "metrics.jsonl")[-1]["miou"]

    selected: list[Path] = []
    run_flags: list[object] = []
    for total_count in (count, 2 * count):
        output = options.output / f"suggested-{total_count}"
        if not (output / "suggestions.txt").exists():
            measure_subprocess(
                "rlseg.suggest",
                *run_flags,
                "--count",
                count,
                "--output_dir",
                output,
                candidates[0].parent,
            )
        selected += map(Path, (output / "suggestions.txt").read_text(encoding="utf-8").splitlines())
        print(
            f"{total_count} suggested: mIoU {train_and_score(output.name, selected):.2f}",
            flush=True,
        )
        run_flags = ["--run_dir", output / "run"]
        scores = []
        for seed in range(options.draws):
            indices = np.random.default_rng(seed).permutation(len(candidates))[:total_count]
            scores.append(
                train_and_score(
                    f"random-{total_count}-{seed}", [candidates[index] for index in indices]
                )
            )
        seed_scores = ", ".join(f"{value:.2f}" for value in scores)
        print(
            f"{total_count} random:    mIoU {statistics.fmean(scores):.2f} ({seed_scores})",
            flush=True,
        )


if __name__ == "__main__":
    main()
