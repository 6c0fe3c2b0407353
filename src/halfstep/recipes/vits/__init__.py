"""``vits``: a voice that turns text into samples in one model, as Piper's do."""
