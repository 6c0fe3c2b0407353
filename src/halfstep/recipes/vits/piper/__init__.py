"""Piper's files: its ONNX voices, its training checkpoints, and the JSON beside them."""
