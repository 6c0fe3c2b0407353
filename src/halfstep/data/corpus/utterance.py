"""The names that code outside ``data`` needs to work with a corpus's utterances."""

from halfstep.data.corpus.holdout import hold_out
from halfstep.data.corpus.records import Corpus, Problem, Utterance, say_problems
from halfstep.data.corpus.split_names import kind_of

__all__ = ["Corpus", "Problem", "Utterance", "hold_out", "kind_of", "say_problems"]
