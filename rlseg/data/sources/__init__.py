"""Label sources: each module reads one label format, as a `LabelSource`."""
