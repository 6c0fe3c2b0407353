"""The transducer's greedy and beam search, against trying every path."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from halfstep.models.transducer import Decoder, TransducerConfig
from halfstep.recipes.rnnt.search import Token, beam_search, greedy_search, timed_words

CLASSES = 3
WIDTH = 8


@pytest.fixture(params=[1, 2], ids=["one label of context", "two"])
def decoder(request):
    config = TransducerConfig(width=WIDTH, context=request.param)
    return Decoder(config, CLASSES, dropout=0.1).eval().requires_grad_(False)


def next_log_probs(decoder, frame, labels):
    context = torch.tensor(([0] * decoder.context + list(labels))[-decoder.context :])
    return decoder.joiner.logits(frame, decoder.predictor(context)).log_softmax(0)


def probabilities_of_all_sequences(decoder, encoded):
    probabilities = defaultdict(float)
    for path in itertools.product(range(CLASSES), repeat=len(encoded)):
        labels = ()
        log_prob = 0.0
        for frame, label in zip(encoded, path, strict=True):
            log_prob += next_log_probs(decoder, frame, labels)[label].item()
            labels += (label,) if label else ()
        probabilities[labels] += math.exp(log_prob)
    return probabilities


def labels_of(tokens):
    return tuple(token.label for token in tokens)


def test_greedy_search_takes_each_frames_best_class_whatever_shares_the_batch(decoder):
    encoded = 3 * torch.randn(3, 30, WIDTH)
    lengths = [25, 1, 12]
    for found, row, length in zip(
        greedy_search(decoder, encoded, lengths), encoded, lengths, strict=True
    ):
        expected = []
        for at, frame in enumerate(row[:length]):
            log_prob, label = next_log_probs(decoder, frame, labels_of(expected)).max(0)
            if label:
                expected.append(Token(label.item(), at, pytest.approx(log_prob.item(), abs=1e-5)))
        assert found == expected
        assert beam_search(decoder, row[:length], beam=1) == [tuple(expected)]
    assert 0 < len(found) < length


def test_a_wide_beam_ranks_all_sequences_by_the_sum_of_their_paths_as_the_loss_does(decoder):
    encoded = torch.randn(4, WIDTH)
    probabilities = probabilities_of_all_sequences(decoder, encoded)

    found = [labels_of(tokens) for tokens in beam_search(decoder, encoded, beam=100)]

    assert found == sorted(probabilities, key=lambda labels: -probabilities[labels])
    for labels in found:
        loss = decoder(encoded[None], [4], torch.tensor([labels], dtype=torch.long), [len(labels)])
        assert math.exp(-loss) == pytest.approx(probabilities[labels], rel=1e-4)


def test_a_word_lasts_while_the_ctc_head_hears_its_last_token_but_not_into_the_next():
    tokens = [Token(1, 2, math.log(0.9)), Token(2, 4, math.log(0.5))]
    tokens += [Token(1, 8, 0.0), Token(1, 10, 0.0)]
    ctc_path = [0, 0, 1, 0, 2, 2, 0, 0, 1, 1, 1, 1]
    words = timed_words(tokens, ctc_path, ["", " a", "b"], frame_seconds=0.5)
    times = [(word.text, word.start, word.end) for word in words]
    assert times == [("ab", 1.0, 3.0), ("a", 4.0, 5.0), ("a", 5.0, 6.0)]
    assert words[0].confidence == pytest.approx(0.5)
    assert timed_words([], ctc_path, [""], frame_seconds=0.5) == []
