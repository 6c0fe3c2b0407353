"""Reading a corpus in any layout as utterances, and checking it."""
