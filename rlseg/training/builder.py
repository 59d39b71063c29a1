"""Builds a run's data, model, trainer and callbacks from the gin configuration."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from rlseg.configuration import gin_text, loading
from rlseg.data.augmentation import Augmentation
from rlseg.data.data_source import DataSource
from rlseg.data.dataset import Dataset
from rlseg.data.label_watcher import LabelWatcher
from rlseg.data.sample_reader import SampleReader
from rlseg.data.splitting.examples import fingerprint_digests
from rlseg.data.splitting.splitter import DescendantSplitter
from rlseg.data.stream import TrainingStream
from rlseg.inference.predictor import InferenceConfig
from rlseg.model import Model
from rlseg.nn.precision import resolve_compute_config
from rlseg.rl.objective import Objective
from rlseg.runs.directory import RunDirectory
from rlseg.runs.metadata import RunMetadata
from rlseg.runs.migrations.split_records import StoredSplitRecord
from rlseg.runs.migrations.unlabelled_images import create_unlabelled_finder
from rlseg.runs.resuming import TRAINING_DATA, VALIDATION_DATA
from rlseg.runs.saved_run import SavedRun
from rlseg.training.auto_config import SAMPLE_IMAGE_COUNT, resolve_settings
from rlseg.training.callbacks.base import Callback, LoopConfig
from rlseg.training.callbacks.calibration import Calibrator
from rlseg.training.callbacks.checkpointing import CheckpointCallback
from rlseg.training.callbacks.final_evaluation import FinalEvaluationCallback, FinalEvaluationConfig
from rlseg.training.callbacks.logging import LoggingCallback
from rlseg.training.callbacks.profiling import ProfilingCallback
from rlseg.training.callbacks.subset_validation import (
    SubsetValidationCallback,
    SubsetValidationConfig,
)
from rlseg.training.callbacks.validation import ValidationCallback
from rlseg.training.devices import Devices
from rlseg.training.feature_cache import FeatureCache
from rlseg.training.initial_weights import InitialWeights, format_parameter_table
from rlseg.training.schedules import EpochIntervals, Schedule
from rlseg.training.teacher import Teacher
from rlseg.training.train_step import TrainStep
from rlseg.training.trainer import Trainer
from rlseg.training.validator import Validator
from rlseg.utils.errors import UserError
from rlseg.utils.sampling import sample_evenly

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumeState:
    """The values that a resumed run resolved when it started."""

    reader: SampleReader
    splits: StoredSplitRecord
    defaults: dict[str, str]
    has_classifier: bool  # whether the pretrained classifier was accepted for its classes
    continuation_command: str  # starts a new run from its weights


class RunBuilder:
    """Loads a run's inputs and resolves its automatic settings, and then builds its trainer.

    Args:
        devices: Where the run trains.
        resume_state: None for a new run.
        user_bindings: The names of the settings that the user bound.
    """

    def __init__(
        self, devices: Devices, resume_state: ResumeState | None, user_bindings: Sequence[str]
    ) -> None:
        self.devices = devices
        self.compute_config = resolve_compute_config()
        self.teacher = Teacher()
        self.initial_weights = InitialWeights(loading.get_macro("WEIGHTS"))
        _check_settings()
        ancestors = [run for run in (self.initial_weights.run, self.teacher.run) if run]
        self.dataset = _load_dataset(resume_state, ancestors)
        directory = self.teacher.unlabelled_dir
        finder = create_unlabelled_finder(self.dataset)
        self.unlabelled_images = finder.find_images(directory) if directory else {}
        self.split_record = dataclasses.replace(
            self.dataset.split_record, unlabelled=list(self.unlabelled_images.values())
        )
        has_classifier = resume_state.has_classifier if resume_state else None
        self.spec = self.initial_weights.resolve_spec(self.dataset.classes, has_classifier)
        settings = resolve_settings(
            self.dataset,
            uses_gpus=devices.are_gpus,
            build_model=lambda: self._build_model()[0],
            user_bindings=user_bindings,
            is_resuming=resume_state is not None,
        )
        gin_text.bind_config(gin_text.format_settings(settings), "the automatic settings")

    def build_trainer(self, run_directory: RunDirectory) -> tuple[Trainer, RunMetadata]:
        """Returns the trainer, and the metadata to store in `run_directory` before it runs."""
        dataset = self.dataset
        devices = self.devices
        with devices.strategy.scope():
            model, restored_names, description = self._build_model()
            distillation = self.teacher.build_distillation_loss(model, dataset.classes)
        pixel_counts = dataset.count_class_pixels("train")[:, :-1]
        unlabelled_paths = list(self.unlabelled_images)
        stream = TrainingStream(
            dataset.splits["train"], dataset.reader, pixel_counts > 0, unlabelled_paths
        )
        objective = Objective(class_pixels=pixel_counts.sum(0).tolist(), distillation=distillation)
        if model.calibration and objective.steps:
            model.calibration.set_class_pixels(pixel_counts.sum(0).tolist())
        step = TrainStep(model, objective, devices.strategy)
        logger.info(f"{description}\n{format_parameter_table(model, restored_names)}")

        global_batch_size = stream.get_global_batch_size(devices.replica_count)
        epoch_steps = math.ceil(len(stream.sources) / global_batch_size)
        schedule = Schedule(epoch=epoch_steps)
        loop_config = LoopConfig(**EpochIntervals().convert_to_steps(epoch_steps))
        callbacks = self._build_callbacks(run_directory, step, stream, loop_config)
        caches = self._build_caches(step, stream)
        trainer = Trainer(step, stream, schedule, devices, caches, callbacks, loop_config.patience)
        compiler = " with XLA" if step.xla else ""
        logger.info(
            f"Training on {devices} in {model.compute_config.dtype.name}{compiler}, "
            f"{global_batch_size} images a step, {epoch_steps:,} steps an epoch, for {schedule}."
        )
        if self.teacher.run:
            logger.info(f"The teacher is {self.teacher.run}.")
        fingerprints = self._list_fingerprints(model)
        return trainer, RunMetadata(dataset.reader, self.spec, fingerprints, global_batch_size)

    def _build_model(self, **overrides: Any) -> tuple[Model, set[str], str]:
        """Returns a model with its initial weights, their names, and a description of them."""
        classes = self.dataset.classes
        model = Model(self.spec, len(classes), self.compute_config, **overrides)
        return model, *self.initial_weights.initialize_model(model, classes)

    def _build_callbacks(
        self,
        run_directory: RunDirectory,
        step: TrainStep,
        stream: TrainingStream,
        loop_config: LoopConfig,
    ) -> list[Callback]:
        dataset = self.dataset
        model = step.model
        inference_config = InferenceConfig()
        logging_callback = None
        if self.devices.is_chief:
            batch_size = stream.get_global_batch_size(self.devices.replica_count)
            logging_callback = LoggingCallback(
                run_directory, model, stream, batch_size, loop_config.log_every
            )
        calibrator = None
        if step.objective.steps:
            sample = sample_evenly(dataset.splits["train"], SAMPLE_IMAGE_COUNT)
            calibrator = Calibrator(model, inference_config, sample, dataset.reader)
        labels = LabelWatcher(dataset.splits["train"], dataset.reader)
        checkpointing = CheckpointCallback(
            run_directory, step.variables, loop_config, calibrator, labels, logging_callback
        )
        callbacks: list[Callback] = (
            [logging_callback, checkpointing] if logging_callback else [checkpointing]
        )
        if loop_config.validate_every:
            validator = Validator(
                model, inference_config, dataset.splits["val"], dataset.reader, self.devices
            )
            score_pretrained = functools.partial(self._score_pretrained, validator)
            validation = ValidationCallback(
                validator, checkpointing, score_pretrained, loop_config.validate_every
            )
            if FinalEvaluationConfig().report:
                callbacks.append(FinalEvaluationCallback(validation))
            callbacks.append(validation)
            if (subset_config := SubsetValidationConfig()).time_share:
                class_presence = dataset.count_class_pixels("val")[:, :-1] > 0
                callbacks.append(
                    SubsetValidationCallback(subset_config, validation, class_presence)
                )
        if self.devices.is_chief:
            callbacks.append(ProfilingCallback(run_directory.tensorboard_directory))
        return callbacks

    def _build_caches(self, step: TrainStep, stream: TrainingStream) -> list[FeatureCache]:
        networks: dict[str, Callable[[tf.Tensor], Sequence[tf.Tensor]]] = {}
        if stream.reuse > 1 and step.model.has_frozen_encoder:
            networks["encoded"] = step.model.encode
        if step.objective.distillation:
            networks["teacher_outputs"] = self.teacher.compute_outputs
        view_count = stream.pool if stream.reuse > 1 else 0
        return [
            FeatureCache(field, network, self.devices, self.compute_config.xla, view_count)
            for field, network in networks.items()
        ]

    def _score_pretrained(self, validator: Validator) -> float | None:
        """Returns the mIoU of the pretrained classifier, if it predicts these classes."""
        has_classifier = self.spec and self.spec.classes == len(self.dataset.classes)
        if self.initial_weights.run or not has_classifier or validator.model.backbone.narrowed:
            return None
        with self.devices.strategy.scope():
            model = self._build_model(warm_start=True, backbone_lr_ratio=0)[0]
        inference_config = dataclasses.replace(validator.inference_config, steps=0)
        baseline = Validator(
            model, inference_config, validator.pairs, validator.reader, self.devices
        )
        return float(baseline.validate()[0]["miou"])

    def _list_fingerprints(self, model: Model) -> dict[str, str]:
        """Returns the fingerprints that must not change when the run resumes. The keys are stored."""
        fingerprints = {
            TRAINING_DATA: self.dataset.compute_fingerprint("train"),
            VALIDATION_DATA: self.dataset.compute_fingerprint("val"),
            "the pretrained weights": self.initial_weights.fingerprint,
            "BACKBONE_LR_RATIO": "zero" if model.frozen else "above zero",
        }
        if self.teacher.run:
            fingerprints["the teacher"] = self.teacher.run.fingerprint
        if digests := [image.digest for image in self.unlabelled_images.values()]:
            fingerprints["the unlabelled images"] = fingerprint_digests(digests, "images")
        return fingerprints


def _check_settings() -> None:
    """Reports an invalid setting before any download starts."""
    for configurable in (
        Schedule,
        EpochIntervals,
        LoopConfig,
        Objective,
        InferenceConfig,
        Augmentation,
    ):
        configurable()


def _load_dataset(resume_state: ResumeState | None, ancestors: Sequence[SavedRun]) -> Dataset:
    if resume_state:
        splitter = resume_state.splits.create_splitter()
        dataset = DataSource().load(reader=resume_state.reader, splitter=splitter)
    else:
        splitters = [run.run_directory.read_splits().create_splitter() for run in ancestors]
        dataset = DataSource().load(splitter=DescendantSplitter(splitters))
    logger.info(dataset.description)
    split_names = ("train", "val") if loading.is_validation_enabled() else ("train",)
    try:
        dataset.validate_splits(*split_names)
    except UserError as error:
        if resume_state is None:
            raise
        raise UserError(
            f"{error}\nIf you have added classes, start a new run from this one:\n"
            f"  {resume_state.continuation_command}"
        ) from None
    return dataset
