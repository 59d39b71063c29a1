"""Trains, evaluates and exports a model, given a directory of images and masks.

python examples/train_and_export.py my_data runs/mine "MAX_MINUTES=2"
"""

import sys
from pathlib import Path

import rlseg

data_dir, run_dir, *gin_params = sys.argv[1:]

segmenter = rlseg.fit(["custom.gin"], data_dir=data_dir, run_dir=run_dir, gin_params=gin_params)

scores = segmenter.evaluate()
print(f"mIoU {scores['miou']:.1%} on {scores['images']} images")

# A notebook displays a prediction as its overlay.
prediction = segmenter.predict(segmenter.pairs("val")[0].image)
prediction.overlay().save(Path(run_dir, "example.png"))

segmenter.export(Path(run_dir, "exported"))
