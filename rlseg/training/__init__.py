"""The training step, optimizers, trainer and callbacks."""
