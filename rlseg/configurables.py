"""Importing this module registers every gin configurable."""

import rlseg.backbones
import rlseg.data.configurables
import rlseg.methods.ciss.reward
import rlseg.methods.fixed_rules
import rlseg.methods.sparse_refinement.exploration
import rlseg.methods.sparse_refinement.high_resolution_refiner
import rlseg.methods.sparse_refinement.patch_refiner
import rlseg.methods.sparse_refinement.policy
import rlseg.methods.sparse_refinement.reward
import rlseg.runs.migrations.format_1_policy
import rlseg.training.session  # noqa: F401
