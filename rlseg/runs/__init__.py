"""The run directory: configuration, checkpoints and logs."""
