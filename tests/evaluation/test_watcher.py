from rlseg.data.resize_config import ResizeConfig
from rlseg.evaluation.watcher import compute_evaluation_key
from rlseg.inference.predictor import InferenceConfig


def test_evaluation_keys_equal_those_that_format_2_stored():
    image_names = ["a.png", "é.jpg"]
    custom = InferenceConfig(
        steps=1, fit=ResizeConfig(64, 32), window=48, scales=[0.5, 1.0], mirror=True
    )
    assert compute_evaluation_key(InferenceConfig(), image_names) == "d7353599"
    assert compute_evaluation_key(custom, image_names) == "02184941"
