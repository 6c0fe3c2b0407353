"""The wall time from a command to a stated WER, for halfstep and for a peer's own recipe."""
