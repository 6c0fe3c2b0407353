"""Error rates with their intervals, and the scores of synthesizers and speaker encoders."""

import numpy as np
import pytest

from halfstep.decoding import scoring, spelling, statistics
from halfstep.decoding.distances import equal_error_rate, warped_distance


def test_error_rates_are_over_the_corpus():
    counts = scoring.count_errors([("a b c d", "a x c"), ("e", "e f"), ("g", ""), ("", "h")])
    rates = scoring.error_rates(counts)
    assert (rates["insertions"], rates["deletions"], rates["substitutions"]) == (2, 2, 1)
    assert (rates["wer"], rates["cer"]) == pytest.approx((500 / 6, 700 / 9))


def test_each_character_of_a_script_without_spaces_counts_as_a_word():
    counts = scoring.count_errors(
        [("我们用deep learning", "我门用deep earning")], by_characters=True
    )
    rates = scoring.error_rates(counts, by_characters=True)
    assert next(iter(rates)) == "cer"
    assert (rates["cer"], rates["wer"]) == pytest.approx((200 / 15, 200 / 5))


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis", "errors"),
    [
        ("en", "twelve of one hundred and five", "12 of 105", 0),
        ("en", "12 cost $1.50", "twelve cost one dollar and fifty cents", 0),
        ("en", "dial five two one in nineteen sixty three", "dial 5 2 1 in 1963", 0),
        ("en", "four one two two six eight", "412-268", 0),
        ("en", "one thousand nine hundred sixty three", "1963", 0),
        ("en", "mister gray's well known colour to day", "mr gray's well-known color today", 0),
        ("de", "ein und zwanzig prozent", "21%", 0),
        ("ru", "ёж и пять", "еж и 5", 0),
        ("zh", "二零二四年有十二个", "2024年有12个", 0),
        ("en", "twelve for four", "20 four for", 3),
        ("en", "a hundred and five", "105", 0),
        ("ro", "și țara", "şi ţara", 0),
        ("fa", "\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0645\u064a \u0631\u0648\u0645", 0),
        ("vi", "má", "ma", 1),
        (None, "twelve", "12", 1),
    ],
)
def test_respelling_leaves_only_the_errors_that_can_be_heard(
    language, reference, hypothesis, errors
):
    assert scoring.word_errors(*spelling.respell(reference, hypothesis, language)) == errors


def test_the_bootstrap_interval_is_the_binomial_one():
    errors = np.arange(1000) < 100
    spread = 196 * (0.1 * 0.9 / 1000) ** 0.5
    assert statistics.interval(errors, np.ones(1000)) == pytest.approx(
        [10 - spread, 10 + spread], abs=0.2
    )


@pytest.mark.parametrize(
    ("error_rates", "t_quantile"), [((20, 22, 27), 4.303), ((20, 22, 27, 19, 22), 2.776)]
)
def test_the_interval_of_a_few_runs_is_students(error_rates, t_quantile):
    errors = [[rate] * 10 for rate in error_rates]  # all utterances alike, so only the runs differ
    spread = t_quantile * np.std(error_rates, ddof=1) / len(error_rates) ** 0.5

    low, high = statistics.interval(errors, [100] * 10)

    assert np.mean(error_rates) - low == pytest.approx(spread, rel=0.15)
    assert high - np.mean(error_rates) == pytest.approx(spread, rel=0.15)


def test_runs_that_agree_have_the_interval_of_their_utterances():
    errors = np.arange(200) < 20
    words = np.ones(200)

    assert statistics.interval([errors] * 3, words) == pytest.approx(
        statistics.interval(errors, words)
    )


def test_the_paired_test_agrees_with_the_sign_test():
    assert statistics.paired_p([1] * 8 + [-1] * 2 + [0] * 50) == pytest.approx(112 / 1024, abs=0.01)
    assert statistics.paired_p([0, 0]) == 1


def test_the_warped_distance_ignores_tempo():
    frames = np.random.default_rng(0).normal(size=(20, 4))
    assert warped_distance(frames, frames.repeat([1, 3] * 10, axis=0)) == pytest.approx(0)
    assert warped_distance(np.zeros((5, 4)), np.full((9, 4), 2.0)) == pytest.approx(2)


@pytest.mark.parametrize(
    ("same", "other", "percent"),
    [
        ([3, 4], [1, 2], 0),
        ([1, 2], [3, 4], 100),
        ([1, 1], [1], 50),
        ([2, 4, 5, 6], [0, 1, 1, 3], 25),
    ],
)
def test_the_equal_error_rate_is_where_misses_and_false_accepts_meet(same, other, percent):
    is_same = np.arange(len(same + other)) < len(same)
    assert equal_error_rate(np.array(same + other, float), is_same) == pytest.approx(percent)
