"""Forced alignment of a long recording with a text that need not match it.

``anchors.py`` finds places where the two surely agree, ``viterbi.py`` aligns what lies between two
of them, and ``aligner.py`` joins the results. ``word_times.py`` and ``segments.py`` then turn
frames into seconds, and words into segments.
"""
