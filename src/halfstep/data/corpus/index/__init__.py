"""The index of a large training set: memory-mapped files that all ranks and workers share.

``training_sets`` keeps the utterances, so that a list is read once. ``memory`` keeps whatever a
recipe works out from all of them, and ``features`` their lengths. ``entries`` is the file format.
"""
