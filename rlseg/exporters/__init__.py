"""The serving graph, and its export as a SavedModel or ONNX."""
