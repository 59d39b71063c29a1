"""Sparse refinement: a policy selects the cells whose pixels are processed again."""
