"""A faster forward pass for transformers' wav2vec2, HuBERT and WavLM, on their own parameters.

The reference implementation is the transformers model, called on each utterance alone.
"""
