"""Rebuilds a stored run's model from its run directory."""

from collections.abc import Sequence
from pathlib import Path

from rlseg.configuration import loading
from rlseg.configuration.defaults import report_setting_type_errors
from rlseg.configuration.gin_state import isolate_bindings
from rlseg.data.data_source import DataSource
from rlseg.data.evaluation_split import select_evaluation_pairs
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.model import Model
from rlseg.nn.precision import resolve_compute_config
from rlseg.nn.scope import ComputeConfig
from rlseg.runs.directory import RunDirectory
from rlseg.runs.migrations.settings import read_stored_config


class RunModel:
    """A run's model in memory, with the weights of `step`."""

    def __init__(
        self,
        run_directory: RunDirectory,
        reader: SampleReader,
        predictor: Predictor,
        step: int | None,
    ) -> None:
        self.run_directory = run_directory
        self.reader = reader
        self.predictor = predictor
        self.step = step
        self.classes = reader.classes
        self.model = predictor.model
        self.inference_config = predictor.inference_config


class TrainedRun(RunModel):
    """A stored run's model and sample reader. It has no trained weights until `restore`.

    Args:
        run_dir: The run directory.
        gin_params: Bindings that override the stored configuration.
        compute_config: None selects one for the hardware. `ComputeConfig()` is float32, for export.
    """

    def __init__(
        self,
        run_dir: str | Path,
        gin_params: Sequence[str] = (),
        compute_config: ComputeConfig | None = None,
    ) -> None:
        run_directory = RunDirectory(run_dir)
        metadata = run_directory.read_metadata()
        run_directory.read_settings()  # reports a missing or invalid config.gin as a run error
        with isolate_bindings(), report_setting_type_errors():
            loading.configure(
                [run_directory.config_path], gin_params, read_stored=read_stored_config
            )
            model = Model(
                metadata.spec,
                len(metadata.reading.classes),
                compute_config or resolve_compute_config(),
            )
            super().__init__(
                run_directory, metadata.reading, Predictor(model, InferenceConfig()), None
            )
            self.source = DataSource()
        self.gin_params = gin_params

    def restore(self, checkpoint: str | int) -> None:
        """Loads the weights of "best", "latest" or a step."""
        step = self.run_directory.resolve_step(checkpoint)
        self.model.load(self.run_directory.checkpoints.read_arrays(step))
        self.step = step

    def pairs(self, split: str = "val", data_dir: str | None = None) -> list[Pair]:
        """Returns the labelled images of a split, or of a list file, for evaluation."""
        splitter = self.run_directory.read_splits().create_splitter()
        return select_evaluation_pairs(self.source, self.reader, splitter, split, data_dir)
