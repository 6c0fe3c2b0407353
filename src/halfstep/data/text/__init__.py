"""Reading text files, and turning text into the units, phones and symbols that models use."""
