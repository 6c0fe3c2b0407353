"""The ``wav2vec2`` recipe: fine-tuning wav2vec2, XLS-R, HuBERT or WavLM with CTC."""
