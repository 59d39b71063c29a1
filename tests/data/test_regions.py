import numpy as np
import pytest

from rlseg.data.labels import regions
from rlseg.outputs.annotations.holes import join_rings


@pytest.mark.parametrize("seed", range(8))
def test_polygon_filled_in_strips_equals_one_pillow_fill(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    exterior = np.array([(-5, -5), (90, 3), (70, 75), (2, 60)])
    holes = rng.integers(0, 70, (150, 1, 2)) + rng.integers(-3, 4, (150, 4, 2))
    polygon = regions.PillowShape("object", "polygon", join_rings([exterior, *holes]))
    actual = polygon.cover((80, 67))
    monkeypatch.setattr(regions, "_MAX_VERTICES_PER_FILL", 10**6)
    np.testing.assert_equal(actual, polygon.cover((80, 67)))
