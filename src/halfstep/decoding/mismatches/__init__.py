"""Finding the transcripts of a list that do not match their audio."""
