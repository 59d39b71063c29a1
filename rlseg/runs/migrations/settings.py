"""Reads the config.gin of a run of any format.

Resuming an earlier run rewrites it in the current format. Nothing else modifies its files.
"""

import re
from pathlib import Path

from rlseg.configuration import gin_text
from rlseg.utils.files import read_text

EARLIER_DEFAULTS_PATH = Path(__file__).with_name("earlier_defaults.gin")


def read_stored_config(path: Path) -> str | None:
    """Returns a run's config.gin, preceded by its version's defaults. None for any other gin file."""
    if path.name != "config.gin" or not path.with_name("run.json").is_file():
        return None
    # Stored imports may name modules that have moved. All built-in configurables are registered.
    return read_text(EARLIER_DEFAULTS_PATH) + re.sub(r"(?m)^import rlseg\b.*", "", read_text(path))


def list_unbound_settings(config_path: Path) -> list[str]:
    """Returns the settings of earlier_defaults.gin that a run's config.gin does not bind."""
    stored = gin_text.read_settings(read_text(config_path), config_path)
    return [
        name
        for name in gin_text.parse_settings(read_text(EARLIER_DEFAULTS_PATH))
        if name not in stored
    ]
