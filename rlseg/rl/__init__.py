"""The rollout, its rewards and its losses: tensors in, tensors out."""
