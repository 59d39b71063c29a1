"""Times each command end to end, on synthetic data sets that no recipe was tuned on."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks.measure import make_gin_flags, measure_seconds, measure_subprocess
from benchmarks.synthetic_data import generate_dataset
from rlseg.runs.directory import RunDirectory
from rlseg.runs.metrics_log import read_lines


class Case(NamedTuple):
    gin_files: list[str]
    step_count: int
    class_count: int
    image_sizes: list[tuple[int, int]]
    train_count: int
    val_count: int
    bindings: tuple[str, ...] = ()


CASES = {
    "many": Case(["custom.gin"], 40, 2, [(256, 256)], 4000, 20),
    "large": Case(["common.gin", "student.gin"], 40, 19, [(2048, 1024)], 40, 10),
    "photographs": Case(["custom.gin"], 10, 4, [(4000, 3000)], 8, 3, ("LOOK_DETAIL=3",)),
    "paper": Case(["common.gin"], 3, 150, [(683, 512), (256, 256), (375, 500), (640, 427)], 40, 4),
}


def time_case(case: Case, directory: Path) -> dict[str, str]:
    """Returns the formatted measurements of `case`, by title. Indented titles are baselines."""
    data_directory = generate_dataset(
        directory / "data", case.class_count, case.image_sizes, case.train_count, case.val_count
    )
    run = RunDirectory(directory / "run")
    flags = [text for name in case.gin_files for text in ("--gin_file", name)]
    flags += ["--data_dir", str(data_directory)]
    data_check = measure_subprocess("rlseg.check_data", *flags, "--output", directory / "data.json")
    decode_seconds = measure_seconds(lambda: _decode_all_files(data_directory))

    if case.gin_files == ["common.gin"]:
        measure_subprocess("benchmarks.reference_weights", directory / "pspnet.ckpt")
        flags += ["--weights", str(directory / "pspnet.ckpt")]
    flags += make_gin_flags(
        f"MAX_STEPS={case.step_count}",
        "LOG_EVERY=1",
        f"CHECKPOINT_EVERY={case.step_count - 1}",
        "SpotChecks.time_share=0",
        *case.bindings,
    )
    start_time = time.time()
    training = measure_subprocess("rlseg.train", *flags, "--run_dir", run.path)
    first_step, *later_steps, validation = read_lines(run.metrics_path)
    step_seconds = statistics.fmean(step["speed/step_seconds"] for step in later_steps)
    wait_seconds = statistics.fmean(step["speed/input_wait_seconds"] for step in later_steps)
    checkpoint_seconds = later_steps[-1]["speed/checkpoint_seconds"]
    checkpoint_bytes = run.checkpoints.get_path(case.step_count).read_bytes()
    import_seconds = measure_seconds(_import_tensorflow)
    write_seconds = measure_seconds(lambda: _write_and_sync(directory / "bytes", checkpoint_bytes))

    def time_command(name: str, *arguments: object) -> str:
        return str(measure_subprocess(f"rlseg.{name}", "--run_dir", run.path, *arguments))

    image_directory = data_directory / "images" / "val"
    results = {
        "check_data": str(data_check),
        "  Pillow decoding every file": f"{decode_seconds:.1f} s",
        "train, to the end of step 1": f"{first_step['time'] - start_time:.1f} s",
        "  importing TensorFlow": f"{import_seconds:.1f} s",
        "a later step": f"{step_seconds:.3f} s, of which {wait_seconds:.3f} s waiting for input",
        "a checkpoint": f"{checkpoint_seconds:.2f} s for {len(checkpoint_bytes) / 1e6:.0f} MB",
        "  writing its bytes": f"{write_seconds:.2f} s",
        "validation": f"{validation['validation_seconds']:.1f} s",
        "train, total": str(training),
        "evaluate": time_command("evaluate"),
        "predict": time_command("predict", "--output_dir", directory / "out", image_directory),
        "export": time_command("export", "--output_dir", directory / "exported"),
    }
    if "custom.gin" in case.gin_files:
        results |= time_custom_features(case, directory, run.path)
    return results


def time_custom_features(case: Case, directory: Path, run_path: Path) -> dict[str, str]:
    """Times pre-annotation, `suggest` and int8 export, with a run and unseen images."""
    # A new seed, because `suggest` skips copies of labelled images, even rotated ones.
    unseen_data = generate_dataset(
        directory / "unseen", case.class_count, case.image_sizes, 0, case.val_count, seed=1
    )
    image_directory = shutil.copytree(unseen_data / "images" / "val", directory / "photos")

    def time_command(name: str, output_name: str, *arguments: object) -> str:
        path_flags = "--run_dir", run_path, "--output_dir", directory / output_name
        return str(measure_subprocess(f"rlseg.{name}", *path_flags, *arguments))

    results = {
        "predict --annotations": time_command(
            "predict", "annotations", "--annotations", "coco", image_directory
        ),
        "suggest": time_command("suggest", "suggested", "--count", 2, image_directory),
        "export in int8": time_command("export", "int8", "--format", "onnx_int8"),
    }
    flags = "--gin_file", "custom.gin", "--data_dir", directory / "annotations" / "annotations"
    data_check = measure_subprocess(
        "rlseg.check_data", *flags, "--output", directory / "outlines.json"
    )
    return results | {"check_data on those outlines": str(data_check)}


def time_demo(directory: Path) -> str:
    flags = "--gin_file", "demo.gin", *make_gin_flags("MAX_STEPS=1", "VALIDATE_EVERY=0")
    start_time = time.time()
    measure_subprocess("rlseg.train", *flags, "--run_dir", directory / "demo")
    first_step = read_lines(directory / "demo" / "metrics.jsonl")[0]
    return f"{first_step['time'] - start_time:.1f} s"


def _decode_all_files(data_directory: Path) -> None:
    for path in data_directory.glob("*/*/*"):
        Image.open(path).load()


def _import_tensorflow() -> None:
    subprocess.run([sys.executable, "-c", "import tensorflow"], check=True, capture_output=True)


def _write_and_sync(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["RLSEG_HOME"] = temporary_directory  # starts with empty caches
        print(f"The demo, to the end of step 1: {time_demo(Path(temporary_directory))}")
        for name in names:
            print(f"\n{name}: {CASES[name]}", flush=True)
            for title, result in time_case(CASES[name], Path(temporary_directory, name)).items():
                print(f"  {title:32}{result}", flush=True)


if __name__ == "__main__":
    main()
