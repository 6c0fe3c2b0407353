"""Beam search, rescoring, and tuning their weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from halfstep.decoding import kneser_ney, tuning
from halfstep.decoding.beam import Alphabet, BeamSearch, Weights
from halfstep.decoding.words import text_of
from halfstep.recipes.common import language_models

CLASSES = "_ abc"
PHONES = Alphabet(blank=0, gap=None, gap_ends_words=False, frame_seconds=0.5)
LETTERS = Alphabet(blank=0, gap=1, gap_ends_words=True, frame_seconds=0.5)
NO_LM = Weights(lm=0.0, word_bonus=0.0)


@pytest.fixture
def model_of(tmp_path):
    """Makes a language model of sentences that are separated by commas."""

    def make(text, order=2):
        sentences = [sentence.split() for sentence in text.split(",")]
        path = tmp_path / "lm.arpa"
        path.write_text("".join(kneser_ney.arpa(sentences, order)))
        return language_models.load(path)

    return make


def spelled(*words):
    return [(word, [CLASSES.index(letter) for letter in word]) for word in words]


def frames(path, doubt=1e-3):
    """Return log-probabilities in which each character of ``path`` is a near-certain frame."""
    probabilities = np.eye(len(CLASSES))[[CLASSES.index(c) for c in path]] + doubt
    return np.log(probabilities / probabilities.sum(1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(
    ("alphabet", "path", "expected"),
    [
        (PHONES, "_aabbb_cc", [("ab", 0.5, 3.0), ("c", 3.5, 4.5)]),
        (PHONES, "ccc", [("c", 0.0, 1.5)]),
        (PHONES, "abc", [("ab", 0.0, 1.0), ("c", 1.0, 1.5)]),
        (LETTERS, " ab_  _cc", [("ab", 0.5, 1.5), ("c", 3.5, 4.5)]),
        (LETTERS, "c c ", [("c", 0.0, 0.5), ("c", 1.0, 1.5)]),
        (LETTERS, "___", []),
    ],
)
def test_a_clear_path_gives_its_words_and_times_at_no_cost(model_of, alphabet, path, expected):
    search = BeamSearch(spelled("ab", "c"), alphabet, model_of("ab c"), rescorer=None, beam=20)
    best = search(frames(path), NO_LM)[0]
    assert [(word.text, word.start, word.end) for word in best.words] == expected
    assert best.acoustic > -0.1


@pytest.mark.parametrize("alphabet", [PHONES, LETTERS])
def test_a_word_that_only_the_lexicon_supplies_has_a_low_confidence(model_of, alphabet):
    search = BeamSearch(spelled("ab", "c"), alphabet, model_of("ab c"), rescorer=None, beam=20)
    log_probs = frames("ac_c_".replace("_", " " if alphabet.gap else "_"))
    log_probs[1] = np.log([0.01, 0.01, 0.01, 0.2, 0.77])
    best = search(log_probs, NO_LM)[0]
    assert [word.text for word in best.words] == ["ab", "c"]
    assert [word.confidence for word in best.words] == pytest.approx([0.2, 1], abs=0.01)


@pytest.mark.parametrize(("path", "expected"), [("c_cc_c_c", "c c c c"), ("cccccccc", "c")])
def test_only_a_blank_tells_a_repeated_word_from_a_long_one(model_of, path, expected):
    search = BeamSearch(spelled("ab", "c"), PHONES, model_of("ab c"), rescorer=None, beam=2)
    assert text_of(search(frames(path), Weights())[0].words) == expected


def test_scores_are_ctcs_likelihood_and_the_language_models(model_of):
    log_probs = torch.randn(6, len(CLASSES)).log_softmax(-1)
    lm = model_of("ab c,c")
    weights = Weights(lm=1.5, word_bonus=-0.5)
    hypotheses = BeamSearch(spelled("ab", "c"), PHONES, lm, rescorer=None, beam=500)(
        log_probs.numpy(), weights
    )
    assert len({text_of(h.words) for h in hypotheses}) == len(hypotheses) > 5
    for hypothesis in hypotheses[:5]:
        texts = [word.text for word in hypothesis.words]
        labels = torch.tensor([CLASSES.index(c) for c in "".join(texts)], dtype=torch.long)
        nll = F.ctc_loss(log_probs, labels, [6], [len(labels)], reduction="sum").item()
        assert hypothesis.acoustic == pytest.approx(-nll, abs=1e-3)
        assert hypothesis.lm == lm.score(texts)


def test_the_language_model_chooses_among_homophones_and_rescoring_can_overrule_it(model_of):
    words = [("to", [2]), ("two", [2]), ("go", [3]), *((f"rare{n}", [2]) for n in range(9))]
    rare = " ".join(word for word, _ in words)
    first = model_of(rare + ",go to" * 5)
    larger = model_of(rare + ",go two" * 5, order=3)
    plain = BeamSearch(words, PHONES, first, rescorer=None, beam=50)(frames("b_a"), Weights())
    rescored = BeamSearch(words, PHONES, first, rescorer=larger, beam=50)(frames("b_a"), Weights())
    assert text_of(plain[0].words) == "go to"
    assert text_of(rescored[0].words) == "go two"


@pytest.mark.parametrize(("truth", "is_trusted"), [("a a", True), ("a b", False)])
def test_tuning_trusts_a_language_model_as_far_as_it_helps(model_of, truth, is_trusted):
    search = BeamSearch(
        spelled("a", "b"), PHONES, model_of("b" + ",a a" * 20), rescorer=None, beam=20
    )
    unsure = frames("a_b")
    unsure[2] = np.log([1e-9, 1e-9, 0.02, 0.98, 1e-9])
    weights = tuning.tune([truth] * 20, lambda w: [search(unsure, w)] * 20, str)
    assert text_of(search(unsure, weights)[0].words) == truth
    assert (weights.lm > Weights().lm) == is_trusted
