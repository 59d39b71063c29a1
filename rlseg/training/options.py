"""The options of a training run, from the command line or from Python."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gin

from rlseg.backbones.sources import is_weights_name
from rlseg.configuration import loading
from rlseg.runs.migrations.settings import read_stored_config
from rlseg.utils.shell import format_command

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainOptions:
    """The flags of the `train` command, with the same names."""

    gin_files: Sequence[PathLike]
    gin_params: Sequence[str] = ()
    data_dir: PathLike | None = None
    images: str | None = None
    masks: str | None = None
    weights: PathLike | None = None
    teacher: PathLike | None = None
    unlabelled_dir: PathLike | None = None
    run_dir: PathLike | None = None

    @property
    def run_path(self) -> Path:
        names = "+".join(Path(file).stem for file in self.gin_files)
        return Path(self.run_dir).expanduser() if self.run_dir else Path("runs", names)

    def configure(self) -> loading.UserBindings:
        """Loads the gin configuration, and returns the bindings that the user specified."""
        user_bindings = loading.configure(
            list(map(Path, self.gin_files)),
            self.gin_params,
            read_stored=read_stored_config,
            DATA_DIR=_make_absolute(self.data_dir),
            IMAGES=self.images,
            MASKS=self.masks,
            WEIGHTS=_make_absolute(self.weights),
            TEACHER=_make_absolute(self.teacher),
            UNLABELLED_DIR=_make_absolute(self.unlabelled_dir),
        )
        # Checked afterwards, because a gin file's imports can register more names.
        if isinstance(self.weights, str) and is_weights_name(self.weights):
            gin.bind_parameter("%WEIGHTS", self.weights)
        return user_bindings

    def format_continuation_command(self) -> str:
        """Returns the command that starts a new run with these options and this run's weights."""
        run_path = self.run_path if self.run_path.name else self.run_path.resolve()
        candidates = (
            run_path.with_name(f"{run_path.name}-{number}") for number in itertools.count(2)
        )
        new_run_path = next(path for path in candidates if not path.exists())
        flags = vars(dataclasses.replace(self, weights=run_path, run_dir=new_run_path)).copy()
        arguments = [
            argument for file in flags.pop("gin_files") for argument in ("--gin_file", file)
        ]
        arguments += [
            argument for param in flags.pop("gin_params") for argument in ("--gin_param", param)
        ]
        arguments += [
            argument for name, value in flags.items() if value for argument in (f"--{name}", value)
        ]
        return format_command("train", *arguments)


def _make_absolute(path: PathLike | None) -> str | None:
    """Returns an absolute path to store. Symlinks are not resolved, as their names may matter."""
    return str(Path(path).expanduser().absolute()) if path else None
