"""Tests the manual's links, and that its reference matches the code."""

import re

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from docs import generate_reference
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[dw]*s/README.md")])
TAG_PLACEHOLDERS = {
    "COMPONENT": "(backbone|base|classification|policy)",
    "STEP": r"\d+",
    "CLASS": ".+",
    "VARIABLE": r".+/.+",
}
PLUGIN_TAG_PREFIXES = "_hparams_/", "custom_scalars__"


def read_prose(path):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", path.read_text("utf-8"))


def list_anchors(path):
    """Returns the anchors that GitHub generates for the headings of `path`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_relative_links_resolve(path):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path)):
        file_name, _, anchor = link.partition("#")
        target_path = path.parent / file_name if file_name else path
        assert target_path.exists(), link
        assert not anchor or anchor in list_anchors(target_path), link


def test_pages_cited_in_source_exist():
    for path in [*ROOT.glob("rlseg/**/*.py"), *ROOT.glob("gin/*.gin")]:
        for page in re.findall(r"docs/\w+\.md", path.read_text("utf-8")):
            assert (ROOT / page).is_file(), path


def test_reference_is_current():
    expected_text = generate_reference.generate_reference()
    actual_text = generate_reference.REFERENCE_PATH.read_text("utf-8")
    assert actual_text == expected_text, "Run python -m docs.generate_reference"


def test_every_gin_parameter_has_a_description():
    for gin_name, (owner, parameter_names) in generate_reference.list_configurables().items():
        descriptions = generate_reference.get_parameter_descriptions(owner)
        assert not set(parameter_names) - descriptions.keys(), gin_name


def test_reference_lists_every_described_macro():
    text = generate_reference.REFERENCE_PATH.read_text("utf-8")
    for name in generate_reference.DESCRIPTIONS["macros"]:
        assert f"| `{name}` |" in text


def test_documented_tags_match_event_file(trained):
    actual_tags = {
        value.tag
        for path in trained.glob("tensorboard/events.out.tfevents.*")
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if not value.tag.startswith(PLUGIN_TAG_PREFIXES)
    }
    undocumented_tags = set(actual_tags)
    for tag in generate_reference.DESCRIPTIONS["tags"]:
        pattern = re.sub(r"[A-Z]+", lambda match: TAG_PLACEHOLDERS[match[0]], tag)
        matches = {actual for actual in actual_tags if re.fullmatch(pattern, actual, re.DOTALL)}
        assert matches, f"The run did not write {tag}"
        undocumented_tags -= matches
    assert not undocumented_tags


def test_conditional_tags_occur_in_source():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("rlseg/**/*.py"))
    for tag in generate_reference.DESCRIPTIONS["conditional_tags"]:
        assert f'"{tag.removeprefix("loss/")}"' in source
