import numpy as np
import pytest
import torch
import torch.nn.functional as F

from halfstep.decoding import kneser_ney, statistics, tuning
from halfstep.decoding.beam import Alphabet, Search, Weights
from halfstep.decoding.words import text_of
from halfstep.recipes.common import language_models

CLASSES = "_ abc"
PHONES = Alphabet(0, None, False, 0.5)
LETTERS = Alphabet(0, 1, True, 0.5)
NO_LM = Weights(0.0, 0.0)


@pytest.fixture
def model_of(tmp_path):
    def make(text, order=2):
        sentences = [sentence.split() for sentence in text.split(",")]
        (path := tmp_path / "lm.arpa").write_text("".join(kneser_ney.arpa(sentences, order)))
        return language_models.load(path)

    return make


def spelled(*words):
    return [(word, [CLASSES.index(letter) for letter in word]) for word in words]


def frames(path, doubt=1e-3):
    chances = np.eye(len(CLASSES))[[CLASSES.index(c) for c in path]] + doubt
    return np.log(chances / chances.sum(1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(
    ("alphabet", "path", "wanted"),
    [
        (PHONES, "_aabbb_cc", [("ab", 0.5, 3.0), ("c", 3.5, 4.5)]),
        (PHONES, "ccc", [("c", 0.0, 1.5)]),
        (PHONES, "abc", [("ab", 0.0, 1.0), ("c", 1.0, 1.5)]),
        (LETTERS, " ab_  _cc", [("ab", 0.5, 1.5), ("c", 3.5, 4.5)]),
        (LETTERS, "c c ", [("c", 0.0, 0.5), ("c", 1.0, 1.5)]),
        (LETTERS, "___", []),
    ],
)
def test_a_clear_path_gives_its_words_and_times_at_no_cost(model_of, alphabet, path, wanted):
    best = Search(spelled("ab", "c"), alphabet, model_of("ab c"), None, 20)(frames(path), NO_LM)[0]
    assert [(word.text, word.start, word.end) for word in best.words] == wanted
    assert best.acoustic > -0.1


@pytest.mark.parametrize(("path", "wanted"), [("c_cc_c_c", "c c c c"), ("cccccccc", "c")])
def test_only_a_blank_tells_a_repeated_word_from_a_long_one(model_of, path, wanted):
    search = Search(spelled("ab", "c"), PHONES, model_of("ab c"), None, 2)
    assert text_of(search(frames(path), Weights())[0].words) == wanted


def test_scores_are_ctcs_likelihood_and_the_language_models(model_of):
    log_probs = torch.randn(6, len(CLASSES)).log_softmax(-1)
    lm, weights = model_of("ab c,c"), Weights(1.5, -0.5)
    found = Search(spelled("ab", "c"), PHONES, lm, None, 500)(log_probs.numpy(), weights)
    assert len({text_of(h.words) for h in found}) == len(found) > 5
    for hypothesis in found[:5]:
        said = [word.text for word in hypothesis.words]
        labels = torch.tensor([CLASSES.index(c) for c in "".join(said)], dtype=torch.long)
        nll = F.ctc_loss(log_probs, labels, [6], [len(labels)], reduction="sum").item()
        assert hypothesis.acoustic == pytest.approx(-nll, abs=1e-3)
        assert hypothesis.lm == lm.score(said)


def test_the_language_model_chooses_among_homophones_and_rescoring_can_overrule_it(model_of):
    words = [("to", [2]), ("two", [2]), ("go", [3]), *((f"rare{n}", [2]) for n in range(9))]
    rare = " ".join(word for word, _ in words)
    first, larger = model_of(f"{rare}{',go to' * 5}"), model_of(f"{rare}{',go two' * 5}", 3)
    plain = Search(words, PHONES, first, None, 50)(frames("b_a"), Weights())
    rescored = Search(words, PHONES, first, larger, 50)(frames("b_a"), Weights())
    assert (text_of(plain[0].words), text_of(rescored[0].words)) == ("go to", "go two")


@pytest.mark.parametrize(("truth", "is_trusted"), [("a a", True), ("a b", False)])
def test_tuning_trusts_a_language_model_as_far_as_it_helps(model_of, truth, is_trusted):
    search = Search(spelled("a", "b"), PHONES, model_of("b" + ",a a" * 20), None, 20)
    unsure = frames("a_b")
    unsure[2] = np.log([1e-9, 1e-9, 0.02, 0.98, 1e-9])
    weights = tuning.tune([truth] * 20, lambda w: [search(unsure, w)] * 20, str)
    assert text_of(search(unsure, weights)[0].words) == truth
    assert (weights.lm > Weights().lm) == is_trusted


def test_the_interval_is_the_binomials_and_the_paired_test_the_sign_tests():
    errors = np.arange(1000) < 100
    spread = 196 * (0.1 * 0.9 / 1000) ** 0.5
    assert statistics.interval(errors, np.ones(1000)) == pytest.approx(
        [10 - spread, 10 + spread], abs=0.2
    )
    low, high = statistics.interval([errors, errors * 3], np.ones(1000))
    assert low < 10 and high > 30
    assert statistics.paired_p([1] * 8 + [-1] * 2 + [0] * 50) == pytest.approx(112 / 1024, abs=0.01)
    assert statistics.paired_p([0, 0]) == 1
