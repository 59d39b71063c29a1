"""Loads a command's settings from gin files, bindings and flags."""

import importlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gin

from rlseg.configuration import gin_text
from rlseg.configuration.gin_state import clear_bindings
from rlseg.utils.errors import UserError, check_argument, format_suggestion
from rlseg.utils.files import SHIPPED_CONFIGS, read_text
from rlseg.utils.tensorflow_setup import start_tensorflow

StoredConfigReader = Callable[[Path], str | None]

_INCLUDE = re.compile(r"""^\s*include\s+['"](.+)['"]\s*(?:#.*)?$""")
# Shells often strip the quotes of PRECISION='float32'.
_BARE_WORD = re.compile(r"([\w./]+\s*=\s*)(?!(?:True|False|None)$)([A-Za-z][\w/.]*)")


@dataclass(frozen=True)
class UserBindings:
    """What the user specified. Every other setting is a default, which a later version may change."""

    recipe: list[str] = field(default_factory=list)  # the shipped gin files
    names: list[str] = field(default_factory=list)  # of the settings that the user bound


def configure(
    files: Sequence[str | Path],
    params: Sequence[str] = (),
    data_only: bool = False,
    read_stored: StoredConfigReader = lambda path: None,
    **macros: Any,
) -> UserBindings:
    """Binds gin's settings. Later files take precedence, then `params`, then `macros`.

    Args:
        files: Paths of gin files, or names of shipped ones.
        params: Individual bindings, such as "MAX_STEPS=10".
        data_only: Whether to skip the configurables that need TensorFlow, and not import it.
        read_stored: Returns the migrated text of a run's stored gin file, or None for any other file.
        **macros: Macro values from flags. None is ignored.

    Returns:
        The shipped files that were loaded, and the names of the settings that the user bound.
    """
    if not data_only:
        start_tensorflow()
    importlib.import_module("rlseg.data.configurables" if data_only else "rlseg.configurables")
    clear_bindings()
    sources = [
        source for name in files for source in _read_file(_locate_file(str(name)), (), read_stored)
    ]
    for param in params:
        bare_word = _BARE_WORD.fullmatch(param.strip())
        sources.append(
            (f"{bare_word[1]}{bare_word[2]!r}" if bare_word else param.strip(), Path("--gin_param"))
        )
    settings: dict[str, str] = {}
    used_macros = set(read_shipped_macros())
    recipe = []
    user_names = set[str]()
    for text, origin in sources:
        bound = gin_text.bind_config(text, str(origin), data_only)
        settings |= bound
        used_macros.update(name for value in bound.values() for name in gin_text.find_macros(value))
        if origin.parent == SHIPPED_CONFIGS:
            recipe.append(origin.name)
            user_names -= bound.keys()
        else:
            user_names |= bound.keys()
        if not read_stored(origin):
            for name, value in bound.items():
                gin_text.check_no_escapes(name, value)
    for name, value in macros.items():
        if value is not None:
            gin.bind_parameter(f"%{name}", value)
            settings[name] = repr(value)
            user_names.add(name)
    _validate_macros(settings, used_macros)
    if isinstance(directory := get_macro("DATA_DIR"), str):
        # The saved configuration must find the data from any working directory.
        gin.bind_parameter("%DATA_DIR", os.path.abspath(os.path.expanduser(directory)))
    if directory is None:
        for name in ("IMAGES", "MASKS"):
            if isinstance(pattern := get_macro(name), str):
                absolute_pattern = os.path.join(os.getcwd(), os.path.expanduser(pattern))
                gin.bind_parameter(f"%{name}", absolute_pattern)
    return UserBindings(list(dict.fromkeys(recipe)), sorted(user_names))


def get_macro(name: str) -> Any:
    """Returns a macro's value, or `None` if it is not set."""
    try:
        return gin.query_parameter(f"%{name}")
    except ValueError:
        return None


def get_setting(name: str) -> Any:
    """Returns a bound parameter's value, and resolves a macro reference."""
    return gin.query_parameter(_resolve_macro_reference(name))


def get_binding_target(name: str) -> str:
    """Returns the macro that the parameter `name` is bound to, or else `name`."""
    return _resolve_macro_reference(name).removeprefix("%")


def _resolve_macro_reference(name: str) -> str:
    reference = repr(gin.query_parameter(name))
    return reference if reference.startswith("%") else name


def is_validation_enabled() -> bool:
    epoch_interval = get_macro("VALIDATE_EVERY_EPOCHS")
    return bool(get_macro("VALIDATE_EVERY") if epoch_interval is None else epoch_interval)


def read_shipped_macros() -> dict[str, str]:
    common = gin_text.parse_settings(read_text(SHIPPED_CONFIGS / "common.gin"))
    return {name: value for name, value in common.items() if name.isupper()}


def _validate_macros(settings: dict[str, str], used_macros: set[str]) -> None:
    """Raises UserError for an unused or undefined macro, or if common.gin is not included."""
    for name, value in settings.items():
        check_argument(
            "." in name or name in used_macros,
            f"{name} is not a setting: nothing uses it.{format_suggestion(name.upper(), used_macros)}",
        )
        for macro_name in gin_text.find_macros(value):
            check_argument(
                macro_name in settings or "." in macro_name,  # gin's own constants have dots
                f"{name} uses %{macro_name}, which is not set.{format_suggestion(macro_name, settings)}",
            )
    check_argument(
        "ROLLOUT_STEPS" in settings,
        "The gin files specify no data set. Start with one, as in --gin_file camvid.gin, "
        "or put include 'common.gin' at the top of your own.",
    )


def _locate_file(name: str, parent_directory: Path | None = None) -> Path:
    candidates = [
        *([parent_directory / name] if parent_directory else []),
        Path(name),
        SHIPPED_CONFIGS / name,
    ]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    shipped = sorted(path.name for path in SHIPPED_CONFIGS.glob("*.gin"))
    raise UserError(
        f"There is no gin file {name}.{format_suggestion(name, shipped)} "
        f"The shipped files are {', '.join(shipped)}."
    )


def _read_file(
    path: Path, parents: tuple[Path, ...], read_stored: StoredConfigReader
) -> list[tuple[str, Path]]:
    """Returns (text, origin) segments of a gin file, with its includes expanded in order.

    Includes are expanded here, because gin would open them in the locale's encoding.
    """
    check_argument(
        path not in parents, f"{path} includes itself. Rename the file or remove the include."
    )
    segments = []
    lines = []
    for line in (read_stored(path) or read_text(path)).split("\n"):
        include = _INCLUDE.match(line)
        lines.append("" if include else line)
        if include:
            segments.append(("\n".join(lines), path))
            name = include[1].replace("\\", "/")
            # A user's camvid.gin may include the shipped camvid.gin.
            shadows_shipped_file = name == path.name and (SHIPPED_CONFIGS / name).is_file()
            included = (
                SHIPPED_CONFIGS / name if shadows_shipped_file else _locate_file(name, path.parent)
            )
            segments += _read_file(included, (*parents, path), read_stored)
            lines = [""] * len(lines)  # keeps the line numbers
    return [*segments, ("\n".join(lines), path)]
