"""Registers the gin configurables of the data package on import."""

import rlseg.data.data_source
import rlseg.data.stream
import rlseg.data.synthetic_scenes  # noqa: F401
