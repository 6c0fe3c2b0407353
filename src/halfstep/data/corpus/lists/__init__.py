"""Lists with a row for each utterance: delimited text, JSON manifests and workbooks.

Each format is parsed into a ``Table``. ``roles`` then decides once, from all its rows, what each
column holds, and ``rows`` makes an utterance of each row by that decision.
"""
