"""Tests that every import and gin name in the released and the current manual resolves."""

import ast
import functools
import importlib
import inspect
import re

import gin
import pytest

import rlseg
from rlseg.configuration import gin_text, loading
from rlseg.segmenter import Segmenter
from tests.helpers import ROOT

# The RELEASED_* lists are what the manual of version 0.2.0 shows. Never edit or remove an entry.
RELEASED_IMPORTS = """
from rlseg import UserError, fit, load
from rlseg.data.labels.regions import Polygons
from rlseg.data.pairs import Drawing
from rlseg.data.sources.annotations import Annotated, collect
from rlseg.data.sources.label_source import LabelSource
from rlseg.nn.inputs import standardise
from rlseg.nn.layers import BiasedConv
from rlseg.nn.resampling import Geometry, pool
from rlseg.parts import Backbone, Exploration, Policy, Refiner, Reward
from rlseg.rl.actor_critic import actor_critic
"""
RELEASED_COMMANDS = "check_data evaluate export predict suggest train"
RELEASED_MACROS = """
ACCUMULATE BACKBONE_LR_RATIO BASE_LR_RATIO BATCH_SIZE CHECKPOINT_EVERY CHECKPOINT_EVERY_EPOCHS
CLASSIFICATION_LR_RATIO CROP_SIZE EVAL_ROLLOUT_STEPS IMITATION_WEIGHT LEARNING_RATE LOG_EVERY
LOG_EVERY_EPOCHS LOOK_DETAIL LOOK_SHARE MAX_EPOCHS MAX_MINUTES MAX_STEPS NUM_DEVICES POLICY_LR_RATIO
PRECISION PROFILE_STEPS ROLLOUT_STEPS SEED UPRIGHT VALIDATE_EVERY VALIDATE_EVERY_EPOCHS
WIDTH_MULTIPLIER
"""
RELEASED_PARAMETERS = """
Augmentation.mirror BaseHead.width Board.histograms ClassificationHead.width DINOv2.layer_decay
DINOv2.stride DINOv2.tuned_layers DINOv2.window DataSource.bands DataSource.encoding DataSource.exif
DataSource.holdout DataSource.ignore DataSource.layouts DataSource.merge DataSource.sources
DataSource.table DataSource.train_list DataSource.val_list DataSource.value_range DataSource.void
Devices.timeout Distillation.prediction_weight Distillation.temperature Ending.report
FeatureCache.device_gigabytes FeatureCache.gigabytes Fit.enlarge_to Fit.long_side Fit.short_side
FixedRule.score FixedRule.threshold Layout.images Layout.masks Loop.keep_checkpoints
MaskFiles.layers Model.backbone Model.classification_head Model.policy_head Model.warm_start
Objective.exploration Objective.pixel_loss Objective.policy_losses Objective.reward Optimizer.rule
PSPNet.batch_statistics PSPNet.output_stride PolicyHead.width Protocol.boundary_width Protocol.mirror
Protocol.overlap Protocol.round_sizes Protocol.scales Protocol.window SGD.momentum SGD.weight_decay
Schedule.decay Schedule.warmup_steps SpotChecks.count SpotChecks.time_share TrainingStream.gigabytes
TrainingStream.pool TrainingStream.reuse TrainingStream.unreadable_share backbone/Optimizer.clip_norm
base/Optimizer.clip_norm classification/Optimizer.clip_norm cross_entropy.balance
divide_cores.streams policy/Optimizer.clip_norm
"""
RELEASED_REFERENCES = """
AdamW Coco DINOv2 FixedRule Layout Muon SGD at_random class_weighted cosine high_entropy
low_confidence low_margin polynomial
"""
RELEASED_GIN_FILES = """
ade20k best best_ade20k camvid cityscapes common custom demo distill fast large_images
pascal_context short_runs small student
"""

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*.*"))]
FILE_SUFFIXES = {"csv", "gin", "jpg", "json", "md", "png", "py", "tif", "txt", "xml", "yaml"}
ENVIRONMENT_PREFIXES = "CUDA_", "HF_", "RLSEG_", "TF_", "XLA_"


@pytest.fixture(autouse=True)
def configure_recipe(fresh_gin):
    loading.configure(["custom.gin"])


def assert_parameter_exists(name):
    gin.bind_parameter(name, None)  # raises ValueError unless it is configurable
    selector, parameter = name.rsplit(".", 1)
    function = gin.get_configurable(selector.split("/")[-1])
    assert (
        parameter
        in inspect.signature(
            function.__init__ if inspect.isclass(function) else function
        ).parameters
    )


@functools.cache
def list_shipped_macros():
    """Returns the macros that the shipped gin files define."""
    texts = (path.read_text("utf-8") for path in ROOT.glob("gin/*.gin"))
    return {name for text in texts for name in gin_text.parse_settings(text) if name.isupper()}


def test_released_imports_resolve():
    exec(RELEASED_IMPORTS, {})
    for command in RELEASED_COMMANDS.split():
        assert callable(importlib.import_module(f"rlseg.{command}").main)


def test_released_python_api_keeps_its_keywords():
    expected_keywords = {
        rlseg.fit: "gin_params data_dir images masks weights teacher unlabelled_dir run_dir",
        rlseg.load: "checkpoint gin_params",
        Segmenter.evaluate: "data_dir split output",
        Segmenter.export: "format",
        Segmenter.predict: "",
    }
    for function, keywords in expected_keywords.items():
        assert inspect.signature(function).parameters.keys() >= set(keywords.split())


def test_released_gin_names_resolve():
    for name in RELEASED_PARAMETERS.split():
        assert_parameter_exists(name)
    for name in RELEASED_REFERENCES.split():
        assert callable(gin.get_configurable(name))
    assert list_shipped_macros() >= set(RELEASED_MACROS.split())
    assert {path.stem for path in ROOT.glob("gin/*.gin")} >= set(RELEASED_GIN_FILES.split())


def test_constant_schedule_resolves_with_its_module():
    """The bare name is ambiguous with gin.constant."""
    assert gin.get_configurable("schedules.constant")(0.5) == 1


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_current_manual_shows_only_valid_imports_and_gin_names(path):
    text = path.read_text("utf-8")
    for block in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        ast.parse(block)
    for statement in re.findall(
        r"(?m)^(?:from rlseg\S* import (?:\([^)]*\)|.*)|import rlseg.*)", text
    ):
        exec(statement, {})
    for module in re.findall(r"python -m (rlseg\.\w+)", text):
        importlib.import_module(module)

    # Examples define configurables of their own, in the same page or in examples/.
    sources = text + "".join(example.read_text("utf-8") for example in ROOT.glob("examples/*.py"))
    example_names = set(re.findall(r"(?m)^(?:class|def) (\w+)", sources))
    gin_snippets = list_gin_snippets(path.suffix, text)
    for snippet in gin_snippets:
        for name, value in gin_text.parse_settings(snippet).items():
            if name.isupper():
                assert name in list_shipped_macros(), snippet
            elif name.split("/")[-1].split(".")[0] not in example_names:
                assert_parameter_exists(name)
            for reference in set(re.findall(r"@(?:\w+/)*(\w+)", value)) - example_names:
                assert callable(gin.get_configurable(reference))
    for reference in set(re.findall(r"`@(\w+)(?:\(\))?`", text)) - example_names:
        assert callable(gin.get_configurable(reference))
    for owner, attribute in re.findall(r"`([A-Z]\w+)\.([a-z_0-9]+)`", text):
        if attribute in FILE_SUFFIXES or not gin.config._REGISTRY.matching_selectors(owner):
            continue
        if not hasattr(gin.get_configurable(owner), attribute):
            assert_parameter_exists(f"{owner}.{attribute}")


def list_gin_snippets(suffix, text):
    """Returns the gin bindings in a file's `--gin_param` flags, inline code and plain code blocks."""
    if suffix == ".gin":
        return [text]
    name = r"(?:[A-Z][A-Z_]+|(?:\w+/)?(?:[A-Z]\w+|[a-z]+_\w+)\.[a-z_0-9]+)"
    snippets = re.findall(rf"`({name} = [^`]+)`", text)
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        if language in ("", "gin"):
            snippets += re.findall(rf"(?m)^{name} = .*", block)
    for flag in re.findall(rf"""--gin_param (?:"({name}=[^"]+)"|({name}=[^\s`]+))""", text):
        # The command line also accepts a string without quotes.
        snippets.append(re.sub(r"=([a-z][\w/.]*)$", r"='\1'", "".join(flag)))
    return [s for s in snippets if not s.startswith((*ENVIRONMENT_PREFIXES, "NAME="))]
