"""Everything that a run does besides stepping. The trainer calls each callback in turn."""
