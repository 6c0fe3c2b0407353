"""From written text to the symbols that a synthesizer reads."""
