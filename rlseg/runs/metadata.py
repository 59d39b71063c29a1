"""Reads and writes run.json, the run's metadata."""

import importlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, Union

import msgspec

from rlseg.backbones.pretrained import BackboneSpec
from rlseg.backbones.registry import list_families
from rlseg.configuration import gin_text
from rlseg.configuration.gin_state import isolate_bindings
from rlseg.data.sample_reader import SampleReader
from rlseg.runs.migrations import settings
from rlseg.runs.migrations.metadata import migrate_metadata
from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import read_text, write_json

FORMAT_VERSION = 3
Spec = TypeVar("Spec", bound=BackboneSpec)
Stored = TypeVar("Stored")


@dataclass(frozen=True)
class RunMetadata(Generic[Spec]):
    """The values that a run derived from its inputs. The field names are the keys of run.json.

    Attributes:
        reading: The sample reader, which includes the classes.
        spec: The pretrained backbone's architecture, or None.
        identity: The fingerprints that must not change when the run resumes.
        global_batch: The number of images per step.
        changes: The settings that changed on resume, each with its step.
        recipe: The names of the shipped gin files that the run used.
        defaults: The names of the settings that the user did not bind.
    """

    reading: SampleReader
    spec: Spec | None
    identity: dict[str, str]
    global_batch: int
    changes: list[dict[str, Any]] = field(default_factory=list)
    recipe: list[str] | None = None
    defaults: list[str] = field(default_factory=list)


def read_metadata(path: Path) -> RunMetadata:
    """Reads run.json at `path`, and migrates it to the current format.

    Raises:
        UserError: If it is missing, invalid or of a newer format.
    """
    check_argument(path.is_file(), f"{path.parent} is not a run directory: it has no run.json.")
    stored = read_run_json(path, dict[str, Any])
    config_path = path.with_name("config.gin")
    try:
        version = msgspec.convert(stored["format"], int)
        check_argument(
            version <= FORMAT_VERSION,
            f"{path.parent} was written by a newer rlseg. Upgrade to open it.",
        )
        stored = migrate_metadata(stored, version, config_path)
        if stored["spec"] is not None:
            _import_family(stored["spec"]["kind"], config_path)
        spec_types = tuple(family.spec_type for family in list_families())
        return msgspec.convert(stored, RunMetadata[Union[spec_types]])  # type: ignore[valid-type] # noqa: UP007
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, or was written by another program ({type(error).__name__}: {error})."
        ) from None


def _import_family(tag: str, config_path: Path) -> None:
    """Runs the imports of a run's configuration, unless the backbone family `tag` is registered."""

    def is_registered() -> bool:
        return any(family.tag == tag for family in list_families())

    if is_registered():
        return
    problem = f"{config_path.parent} needs the backbone family {tag!r}"
    config_text = (config_path.is_file() and settings.read_stored_config(config_path)) or ""
    for module in gin_text.list_imports(config_text, config_path):
        try:
            # Gin rejects registration if the caller has finalized its config.
            with isolate_bindings():
                importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"{problem}, and `import {module}` in its config.gin failed ({error}). "
                "Install that module, or add its directory to PYTHONPATH."
            ) from None
    check_argument(
        is_registered(),
        f"{problem}, which is not registered. Add an `import` of its module to {config_path}.",
    )


def write_metadata(path: Path, metadata: RunMetadata) -> None:
    write_json(path, {"format": FORMAT_VERSION, **msgspec.to_builtins(metadata)})


def read_run_json(path: Path, schema: type[Stored]) -> Stored:
    """Reads one of a run's JSON files, and checks the type of every value in it."""
    try:
        return msgspec.convert(json.loads(read_text(path)), schema)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}).") from None
