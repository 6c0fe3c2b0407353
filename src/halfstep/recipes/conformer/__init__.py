"""The ``conformer`` recipe: CTC over characters or sentencepiece units."""
