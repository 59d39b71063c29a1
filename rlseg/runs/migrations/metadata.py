"""Converts the contents of an earlier format's run.json to the current format."""

from pathlib import Path
from typing import Any

from rlseg.configuration import gin_text
from rlseg.runs.migrations.sample_readers import migrate_reader
from rlseg.utils.files import read_text

# The bindings of format 1's built-in gin files that differ from the current ones.
_FORMAT_1_BINDINGS = {
    "Model.policy_head": "@LookPolicy",
    "LookPolicy.budget": "@Budget()",
    "Objective.policy_losses": "@actor_critic",
    "Objective.discount": "0.5",
    "Objective.entropy_weight": "0.005",
    "Optimizer.rule": "@AdamW",
    "BATCH_SIZE": "4",
    "TrainingStream.reuse": "4",
}
_SPEC_TYPES = {"Design": "resnet", "TransformerDesign": "transformer"}


def migrate_metadata(stored: dict[str, Any], version: int, config_path: Path) -> dict[str, Any]:
    """Returns `stored`, which has the format `version`, in the current format."""
    if version == 1:
        stored = _migrate_format_1(stored, config_path)
    if version < 3:
        stored = stored | {"reading": migrate_reader(stored["reading"])}
    return stored


def _migrate_format_1(stored: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """Returns `stored` in format 2."""
    spec = stored["design"]
    if spec is not None:
        spec = {"std" if key == "deviation" else key: value for key, value in spec.items()}
        spec["kind"] = _SPEC_TYPES[spec["kind"]]
    unchanged = {key: stored[key] for key in ("identity", "global_batch", "changes")}
    config_text = read_text(config_path) if config_path.is_file() else ""
    bindings = gin_text.read_settings(config_text, config_path)
    defaults = [name for name, value in _FORMAT_1_BINDINGS.items() if bindings.get(name) == value]
    reader = {"classes": stored["classes"]}
    return unchanged | {"reading": reader, "spec": spec, "defaults": defaults}
