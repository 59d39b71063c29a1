"""Initializes a model randomly, from a pretrained network, or from another run."""

from pathlib import Path

import msgspec

from rlseg.backbones.class_names import is_same_class_list
from rlseg.backbones.pretrained import BackboneSpec, Pretrained, hash_arrays
from rlseg.backbones.sources import is_weights_name, read_pretrained
from rlseg.data.labels.classes import Classes
from rlseg.model import COMPONENT_NAMES, Model, get_component_name
from rlseg.reports.tables import format_table
from rlseg.runs.saved_run import find_run_directory, read_run
from rlseg.training.restore import restore_from_run, restore_pretrained


class InitialWeights:
    """The source that --weights specifies. A pretrained network is fetched lazily."""

    def __init__(self, weights: str | None) -> None:
        is_run = weights and not is_weights_name(weights) and find_run_directory(Path(weights))
        self.weights = weights
        self.run = read_run(Path(weights)) if weights and is_run else None
        self.fingerprint = self.run.fingerprint if self.run else "none"
        self._pretrained: Pretrained | None = None

    def resolve_spec(
        self, classes: Classes, has_classifier: bool | None = None
    ) -> BackboneSpec | None:
        """Returns the backbone's architecture, without a classifier that is for other classes.

        Args:
            classes: The data set's classes.
            has_classifier: Whether a resumed run kept the classifier. None for a new run.
        """
        if self.run or not self.weights:
            return self.run.spec if self.run else None
        pretrained = read_pretrained(self.weights)
        self._pretrained = pretrained
        spec = pretrained.spec
        names = pretrained.class_names
        self.fingerprint = f"{spec.family}, {hash_arrays(pretrained.arrays)}"
        if has_classifier is None:
            has_classifier = not names or is_same_class_list(names, classes.names)
        if has_classifier:
            return spec
        return msgspec.structs.replace(spec, classes=None, classifier_width=None)

    def initialize_model(self, model: Model, classes: Classes) -> tuple[set[str], str]:
        """Assigns the weights, and returns the restored variable names and a message for the log."""
        if not self.weights:
            return set(), "No pretrained weights: every component is randomly initialized."
        if self.run is None:
            # A second call reads the file again, so that its arrays need not stay in memory.
            pretrained = self._pretrained or read_pretrained(self.weights)
            self._pretrained = None
            return restore_pretrained(model, pretrained), _describe_pretrained(model, pretrained)
        run = self.run
        restored = restore_from_run(model, run.arrays, run.classes.names == classes.names, str(run))
        lines = [f"Restored {run}"]
        for title, names in (("New", model.variables), ("Not used", run.arrays)):
            if layers := _list_unrestored_layers(list(names), restored):
                lines.append(f"{title}: {', '.join(layers)}")
        return restored, "\n".join(lines)


def format_parameter_table(model: Model, restored: set[str]) -> str:
    rows: list[tuple[str, ...]] = [("  parameters", "restored", "new", "trainable")]
    for component in COMPONENT_NAMES:
        sizes = {
            name: variable.shape.num_elements()
            for name, variable in model.variables.items()
            if get_component_name(name) == component
        }
        columns = (
            restored & sizes.keys(),
            sizes.keys() - restored,
            model.get_trainable_variables(component),
        )
        rows.append(
            (f"  {component}", *(f"{sum(sizes[name] for name in names):,}" for names in columns))
        )
    return format_table(rows)


def _describe_pretrained(model: Model, pretrained: Pretrained) -> str:
    spec = pretrained.spec
    names = pretrained.class_names or []
    network = f"a slice of {spec}" if model.backbone.narrowed else str(spec)
    message = f"Restored {network} from {pretrained.path}"
    if model.has_pretrained_classifier:
        return f"{message}\nThe base head starts as its classifier, and the correction at zero."
    if spec.classes not in (None, model.class_count):
        difference = f"has {spec.classes} classes and the data has {model.class_count}"
    elif spec.classes and model.spec and not model.spec.classes:
        examples = [*names[:5], "..."] if len(names) > 5 else names
        difference = f"is for other classes ({', '.join(examples)})"
    else:
        return message
    return f"{message}\nIts classifier {difference}, so the base head is a new classifier."


def _list_unrestored_layers(names: list[str], restored: set[str]) -> list[str]:
    """Returns the shortest path prefixes that contain no restored variable, such as a head's name."""

    def list_prefixes(name: str) -> list[str]:
        segments = name.split("/")
        return ["/".join(segments[: depth + 1]) for depth in range(len(segments))]

    restored_prefixes = {path for name in restored for path in list_prefixes(name)}
    unrestored = (name for name in names if name not in restored)
    return list(
        dict.fromkeys(
            next(p for p in list_prefixes(n) if p not in restored_prefixes) for n in unrestored
        )
    )
