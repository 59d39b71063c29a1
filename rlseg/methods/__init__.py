"""The methods. Each provides a refiner, a policy and a reward for the shared rollout."""
