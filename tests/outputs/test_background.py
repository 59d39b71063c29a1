"""Reports, outlines and annotation readers agree on the background class."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlseg.data.labels.classes import Classes
from rlseg.outputs.annotations.formats import Labelme
from rlseg.outputs.annotations.outlines import trace_outlines


@pytest.mark.parametrize(
    ("names", "expected_index"),
    [
        (["leaf", " Background"], 1),
        (["_background_", "leaf"], 0),
        (["class 0", "class 1"], 0),
        (["BG", "leaf"], 0),
        (["none", "background"], 1),
        (["road", "sky"], None),
    ],
)
def test_only_background_has_no_outline(names, expected_index):
    classes = Classes(names, [0, 1], [0, 1], [])
    labels = np.repeat(np.uint8([[0] * 10 + [1] * 10]), 20, axis=0)
    outlined_labels = {
        outline.label for outline in trace_outlines(labels, names, Labelme.fill_rule)
    }
    assert classes.background_index == expected_index
    assert outlined_labels == {0, 1} - {expected_index}
    assert classes.get_label(SimpleNamespace(name="background")) == expected_index
