"""An agent as one ONNX graph, from raw observation to env action."""
