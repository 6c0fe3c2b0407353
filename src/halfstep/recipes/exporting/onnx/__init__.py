"""``--format onnx``: graphs for ONNX Runtime, and the files beside them that sherpa-onnx reads."""
