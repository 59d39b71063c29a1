"""Tests that the wheel works without the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.helpers import CHECKPOINTS, ROOT, TINY_FAST_BINDINGS

# Argument order: the installation directory, a format 1 run, the data, the weights, gin bindings.
SCRIPT = """
import sys
from pathlib import Path

site_directory, old_run, data_dir, weights, *bindings = sys.argv[1:]
opened_paths = set()
sys.addaudithook(lambda event, args: opened_paths.add(str(args[0])) if event == "open" else None)

import gin
import rlseg

rlseg.fit("custom.gin", gin_params=bindings, data_dir=data_dir, weights=weights, run_dir="run")
rlseg.load(old_run)
try:
    gin.get_configurable("DataSource")(data_dir, table="camvid").load()
except rlseg.UserError:
    pass  # the table is read, but these masks need not match it

for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "rlseg":
        assert Path(module.__file__).is_relative_to(site_directory), module
Path("opened.txt").write_text("\\n".join(opened_paths), "utf-8", "replace")
"""


def run_command(*arguments, cwd, **environment):
    result = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_wheel_trains_outside_the_checkout(data, tmp_path):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    tracked_names = run_command("git", "ls-files", "-z", cwd=ROOT).split("\0")
    tracked_names = [name for name in tracked_names if (ROOT / name).is_file()]
    for name in tracked_names:
        (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source_directory / name)
    build = "from setuptools import build_meta; build_meta.build_wheel('../dist')"
    run_command(sys.executable, "-c", build, cwd=source_directory)
    shutil.rmtree(source_directory)
    (wheel_path,) = tmp_path.glob("dist/rlseg-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(site_directory)
        packaged_names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packaged_names == {
        f"rlseg/configs/{name.removeprefix('gin/')}" if name.startswith("gin/") else name
        for name in tracked_names
        if name.startswith(("gin/", "rlseg/"))
    }

    old_run = ROOT / "tests/fixtures/format_1/paper"
    bindings = (
        *TINY_FAST_BINDINGS,
        "Fit.enlarge_to=1",
        "ROLLOUT_STEPS=0",
        "MAX_STEPS=1",
        "UPRIGHT=True",
    )
    arguments = site_directory, old_run, data, CHECKPOINTS / "dinov2.safetensors", *bindings
    run_command(
        sys.executable, "-c", SCRIPT, *arguments, cwd=tmp_path, PYTHONPATH=str(site_directory)
    )
    assert (tmp_path / "run/finished").exists()
    assert (tmp_path / "run/reports/val-1.html").is_file()
    opened_paths = set(
        map(os.path.normpath, (tmp_path / "opened.txt").read_text("utf-8").splitlines())
    )
    for name in ("custom.gin", "common.gin", "camvid.csv", "run.jinja", "earlier_defaults.gin"):
        expected_paths = set(map(str, site_directory.rglob(name)))
        assert {path for path in opened_paths if os.path.basename(path) == name} == expected_paths
        assert expected_paths
