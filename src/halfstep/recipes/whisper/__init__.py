"""The ``whisper`` recipe: fine-tuning Whisper."""
