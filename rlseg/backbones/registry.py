"""The registry of pretrained backbone families. A module outside the package can add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf

from rlseg.backbones.pretrained import Arrays, BackboneSpec, Pretrained
from rlseg.parts import Backbone
from rlseg.utils.downloads import Download

FileReader = Callable[[Path], Pretrained | None]
StateTranslator = Callable[[Path, Arrays, dict[str, Any]], Pretrained | None]


@dataclass(frozen=True, kw_only=True)
class BackboneFamily:
    """Everything that is specific to one family of pretrained networks.

    A reader returns None for a checkpoint of another family, and raises `UserError` for an invalid
    checkpoint of its own.

    Attributes:
        spec_type: The architecture's type. Its `tag` identifies the family in run.json.
        network: The gin configurable that `Model.backbone` must be bound to.
        translate_state: Reads `(path, arrays, config)` of a safetensors file or a Hugging Face model
            directory. `config` is the directory's config.json, and is otherwise empty.
        file_readers: Readers of other file formats, by lowercase suffix.
        downloads: The checkpoints that `--weights` can name.
        hub_pattern: A regular expression for the Hugging Face repositories that `--weights` can name.
        check_hub_config: Receives `(repository, config)`, and can raise before the weights' download.
        slice_arrays: Cuts `(arrays, variables)` to the shapes of a network that is `narrowed`.
        gin_file: The recipe that an error recommends if `Model.backbone` is another network.
    """

    spec_type: type[BackboneSpec]
    network: type[Backbone]
    translate_state: StateTranslator | None = None
    file_readers: Mapping[str, FileReader] = field(default_factory=dict)
    downloads: Mapping[str, Download] = field(default_factory=dict)
    hub_pattern: str | None = None
    check_hub_config: Callable[[str, dict[str, Any]], None] | None = None
    slice_arrays: Callable[[Arrays, Mapping[str, tf.Variable]], Arrays] | None = None
    gin_file: str | None = None

    @property
    def tag(self) -> str:
        return str(self.spec_type.__struct_config__.tag)

    @property
    def usage_hint(self) -> str:
        if self.gin_file:
            return f"Add --gin_file {self.gin_file} to use it."
        return f"Set Model.backbone = @{self.network.__name__} to use it."


_FAMILIES: dict[str, BackboneFamily] = {}


def register_family(family: BackboneFamily) -> None:
    """Adds `family`. A module may register its own tag again, as it does when it is reloaded."""
    owner = _FAMILIES.get(family.tag, family).spec_type.__module__
    if owner != family.spec_type.__module__:
        raise ValueError(f"The backbone tag {family.tag!r} is already registered by {owner}.")
    _FAMILIES[family.tag] = family


def list_families() -> list[BackboneFamily]:
    """Returns the families by priority: a later one can claim an earlier one's files and names."""
    return list(_FAMILIES.values())[::-1]


def get_family(spec: BackboneSpec) -> BackboneFamily:
    return _FAMILIES[str(spec.__struct_config__.tag)]
