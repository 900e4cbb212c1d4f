"""Running models: the predictor, the fast engine, ONNX export and activation maps."""
