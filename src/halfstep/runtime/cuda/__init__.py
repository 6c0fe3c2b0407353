"""CUDA graphs, padded shapes and copies to the GPU."""
