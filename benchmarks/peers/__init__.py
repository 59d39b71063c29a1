"""PyTorch baselines for rlseg. They import neither rlseg nor TensorFlow.

Use a separate environment, with `pip install segmentation-models-pytorch transformers`.
"""
