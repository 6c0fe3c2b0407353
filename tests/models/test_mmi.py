"""The LF-MMI loss, against an enumeration of all paths and against PyTorch's CTC.

A transcript is a list of words. A word is a list of pronunciations, which are tuples of phones.
"""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import CPU

from halfstep.data.text.lexicon import SILENCE, Lexicon
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.ctc import frames_needed
from halfstep.ops.mmi import Graphs, mmi_losses
from halfstep.precision.formats import Numerics
from halfstep.recipes.mmi import graphs
from halfstep.runtime.system.memory import MemoryCounter

CLASSES = 4
BLANK = 0


def random_bigram(classes=CLASSES):
    return torch.randn(classes, classes, dtype=torch.float64).log_softmax(1)


def random_transcript(rng, words, classes=CLASSES, most_phones=2):
    def pronunciation():
        return tuple(rng.randrange(2, classes) for _ in range(rng.randint(1, most_phones)))

    def word():
        return sorted({pronunciation() for _ in range(rng.randint(1, 4))})

    return [word() for _ in range(words)]


def phone_sequences(transcript):
    """Yield the phones of every choice of pronunciations and silences."""
    for pronunciations in itertools.product(*transcript):
        for pauses in itertools.product([(), (SILENCE,)], repeat=len(transcript) + 1):
            phones = pauses[0]
            for pronunciation, pause in zip(pronunciations, pauses[1:], strict=True):
                phones += pronunciation + pause
            yield phones


def loss_by_enumeration(scores, transcript, bigram):
    allowed = list(phone_sequences(transcript))
    scores = scores.tolist()
    bigram = bigram.tolist()
    numerator = 0.0
    denominator = 0.0
    for path in itertools.product(range(CLASSES), repeat=len(scores)):
        phones = tuple(label for label, _ in itertools.groupby(path) if label != BLANK)
        log_score = sum(frame[label] for frame, label in zip(scores, path, strict=True))
        log_score += sum(bigram[a][b] for a, b in itertools.pairwise((0, *phones, 0)))
        denominator += math.exp(log_score)
        numerator += math.exp(log_score) * allowed.count(phones)
    return math.log(denominator / numerator) if numerator else math.inf


@pytest.mark.parametrize("seed", range(6))
def test_a_padded_batch_equals_the_enumeration_of_all_paths(seed):
    rng = random.Random(seed)
    transcripts = [random_transcript(rng, words) for words in (2, 0, 1, 3)]
    frames = [5, 3, 1, 4]
    bigram = random_bigram()
    scores = 3 * torch.randn(4, 7, CLASSES, dtype=torch.float64)
    actual = mmi_losses(scores, frames, graphs.numerators(transcripts), bigram)
    expected = [
        loss_by_enumeration(scores[row, : frames[row]], transcripts[row], bigram)
        for row in range(4)
    ]
    assert actual.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_the_quickest_pronunciation_needs_the_fewest_frames(seed):
    rng = random.Random(seed)
    for words in (2, 1, 3):
        transcript = random_transcript(rng, words)
        fewest = min(frames_needed(phones) for phones in phone_sequences(transcript))
        assert frames_needed(graphs.shortest_pronunciation(transcript)) == fewest


@pytest.mark.parametrize("ctc_weight", [0.0, 0.3])
def test_the_gradient_matches_finite_differences(ctc_weight):
    two_words = [[(2,), (3, 2)], [(2, 3)]]
    repeated_phone = [[(3, 3)]]
    numerators = graphs.numerators([two_words, repeated_phone])
    scores = torch.randn(2, 6, CLASSES, dtype=torch.float64, requires_grad=True)
    bigram = random_bigram()
    assert torch.autograd.gradcheck(
        lambda x: mmi_losses(x, [6, 4], numerators, bigram, ctc_weight), scores
    )


def test_with_all_the_weight_on_ctc_it_is_pytorchs_ctc():
    log_probs = torch.randn(1, 30, 6, dtype=torch.float64).log_softmax(-1)
    log_probs[..., SILENCE] = -1e4
    labels = (2, 3, 3, 5, 4)
    two_words = [[labels[:2]], [labels[2:]]]
    no_bigram = torch.zeros(6, 6)
    actual = mmi_losses(log_probs, [30], graphs.numerators([two_words]), no_bigram, ctc_weight=1.0)
    expected = F.ctc_loss(log_probs[0], torch.tensor(labels), [30], [5], reduction="sum")
    assert actual.item() == pytest.approx(expected.item())


def test_an_utterance_that_cannot_align_is_infinite_and_does_not_affect_the_others():
    scores = torch.randn(2, 4, CLASSES, requires_grad=True)
    needs_three_frames = [[(2, 2)]]
    numerators = graphs.numerators([needs_three_frames, needs_three_frames])
    losses = mmi_losses(scores, [2, 4], numerators, random_bigram())
    losses[1].backward()
    assert losses[0] == math.inf
    assert losses[1].isfinite()
    assert not scores.grad[0].any()
    assert scores.grad[1].any()
    assert scores.grad.isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_long_confident_and_wrong_scores_keep_fp32s_accuracy_in_any_precision(precision):
    transcript = random_transcript(random.Random(0), words=30, classes=20, most_phones=4)
    numerators = graphs.numerators([transcript])
    bigram = random_bigram(20)
    in_fp16 = (12 * torch.randn(1, 400, 20)).log_softmax(-1).half()
    in_fp32 = in_fp16.float().requires_grad_()
    in_fp64 = in_fp16.double().requires_grad_()
    expected = mmi_losses(in_fp64, [400], numerators, bigram)
    expected.backward()

    numerics = Numerics(precision)
    with numerics.kernels(torch.nn.Identity(), CPU), numerics.forward(CPU):
        actual = mmi_losses(in_fp32, [400], numerators, bigram.float())
        actual.backward()
        assert mmi_losses(in_fp16, [400], numerators, bigram.float()) == actual
    assert actual.dtype == torch.float32
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (in_fp32.grad - in_fp64.grad).norm() < 0.005 * in_fp64.grad.norm()


def test_a_pair_of_phones_that_training_never_saw_has_a_finite_loss():
    texts = ["ab ab", "c"]
    lexicon = Lexicon.of(None, texts, Normaliser())
    bigram = graphs.bigram(texts, lexicon)
    assert torch.allclose(bigram.exp().sum(1), torch.ones(lexicon.classes))
    [(a, b, c)] = lexicon.pronunciations("abc")
    assert bigram[a, b] > bigram[b, c] + 1
    numerators = graphs.numerators([lexicon.pronounce("bca never-spelled")])
    assert mmi_losses(torch.randn(1, 9, lexicon.classes), [9], numerators, bigram).isfinite()


def test_memory_follows_frames_times_states_and_not_the_denominators_arcs():
    def peak_bytes(frames=150, words=6, classes=20):
        transcript = [[(2, 3, 4)]] * words
        numerators = graphs.numerators([transcript, transcript])
        scores = torch.randn(2, frames, classes)
        bigram = random_bigram(classes).float()
        with MemoryCounter(0, None) as counter:
            mmi_losses(scores, [frames, frames], numerators, bigram)
        return counter.peak

    limit = 2.1 * peak_bytes()
    assert peak_bytes(frames=300) < limit
    assert peak_bytes(words=12) < limit
    assert peak_bytes(classes=40) < limit


def test_no_value_is_read_from_the_device():
    # The meta device has no values, so reading one raises.
    numerators = graphs.numerators([[[(2, 3)], [(3,), (2,)]]])
    numerators = Graphs(numerators.phones.to("meta"), numerators.neighbours.to("meta"))
    scores = torch.zeros(1, 5, CLASSES, device="meta", requires_grad=True)
    mmi_losses(scores, [5], numerators, random_bigram().to("meta")).sum().backward()
    assert scores.grad.shape == scores.shape
