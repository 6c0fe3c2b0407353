import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import CPU

from halfstep.data.text.lexicon import SILENCE, Lexicon
from halfstep.decoding.ctc import frames_needed
from halfstep.ops.mmi import GRAPHED, mmi_losses
from halfstep.precision.formats import Numerics
from halfstep.recipes.mmi import graphs
from halfstep.runtime import fast_paths
from halfstep.runtime.system.memory import LiveBytes

CLASSES = 4


def random_bigram(classes=CLASSES):
    return torch.randn(classes, classes, dtype=torch.float64).log_softmax(1)


def sequences(said):
    """Every choice of pronunciations and silences."""
    for ways in itertools.product(*said):
        for pauses in itertools.product([(), (SILENCE,)], repeat=len(said) + 1):
            yield sum((pause + way for pause, way in zip(pauses, (*ways, ()), strict=True)), ())


def by_enumeration(scores, said, bigram):
    allowed, ours, every = list(sequences(said)), 0.0, 0.0
    scores, bigram = scores.tolist(), bigram.tolist()
    for path in itertools.product(range(CLASSES), repeat=len(scores)):
        phones = tuple(phone for phone, _ in itertools.groupby(path) if phone)
        weight = sum(frame[label] for frame, label in zip(scores, path, strict=True))
        weight += sum(bigram[a][b] for a, b in itertools.pairwise((0, *phones, 0)))
        every, ours = every + math.exp(weight), ours + math.exp(weight) * allowed.count(phones)
    return math.log(every / ours) if ours else math.inf


def random_transcript(rng, words, classes=CLASSES, longest=2):
    def way():
        return tuple(rng.randrange(2, classes) for _ in range(rng.randint(1, longest)))

    return [sorted({way() for _ in range(rng.randint(1, 4))}) for _ in range(words)]


@pytest.mark.parametrize("seed", range(6))
def test_a_padded_batch_equals_the_enumeration_of_all_paths(seed):
    rng = random.Random(seed)
    said = [random_transcript(rng, words) for words in (2, 0, 1, 3)]
    frames, bigram = [5, 3, 1, 4], random_bigram()
    scores = 3 * torch.randn(4, 7, CLASSES, dtype=torch.float64)
    found = mmi_losses(scores, frames, graphs.numerators(said), bigram)
    wanted = [by_enumeration(scores[i, : frames[i]], said[i], bigram) for i in range(4)]
    assert found.tolist() == pytest.approx(wanted)
    for transcript in filter(None, said):
        fewest = min(map(frames_needed, sequences(transcript)))
        assert frames_needed(graphs.quickest(transcript)) == fewest


@pytest.mark.parametrize("ctc_weight", [0.0, 0.3])
def test_gradcheck(ctc_weight):
    numerators = graphs.numerators([[[(2,), (3, 2)], [(2, 3)]], [[(3, 3)]]])
    scores, bigram = torch.randn(2, 6, CLASSES, dtype=torch.float64), random_bigram()
    assert torch.autograd.gradcheck(
        lambda x: mmi_losses(x, [6, 4], numerators, bigram, ctc_weight), scores.requires_grad_()
    )


def test_in_fixed_chunks_as_on_a_gpu_it_is_the_same():
    rng = random.Random(0)
    numerators = graphs.numerators([random_transcript(rng, words) for words in (5, 1, 3)])
    scores, bigram = torch.randn(3, 37, CLASSES).double().requires_grad_(), random_bigram()
    found = []
    for names in ((), (GRAPHED.name,)):
        with fast_paths.taking(frozenset(names)):
            losses = mmi_losses(scores, [37, 5, 20], numerators, bigram, 0.1)
        found.append((losses, *torch.autograd.grad(losses.sum(), scores)))
    torch.testing.assert_close(*found)


def test_with_all_the_weight_on_ctc_it_is_pytorchs_ctc():
    log_probs = torch.randn(1, 30, 6, dtype=torch.float64).log_softmax(-1)
    log_probs[..., SILENCE], labels = -1e4, (2, 3, 3, 5, 4)
    numerators, free = graphs.numerators([[[labels[:2]], [labels[2:]]]]), torch.zeros(6, 6)
    wanted = F.ctc_loss(log_probs[0], torch.tensor(labels), [30], [5], reduction="sum")
    assert mmi_losses(log_probs, [30], numerators, free, 1.0).item() == pytest.approx(wanted.item())


def test_an_utterance_that_cannot_align_is_infinite_and_spoils_no_other():
    scores, bigram = torch.randn(2, 4, CLASSES, requires_grad=True), random_bigram()
    losses = mmi_losses(scores, [2, 4], graphs.numerators([[[(2, 2)]], [[(2, 2)]]]), bigram)
    losses[1].backward()
    assert losses[0] == math.inf and losses[1].isfinite()
    assert not scores.grad[0].any() and scores.grad[1].any() and scores.grad.isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_long_confident_and_wrong_scores_keep_fp32s_accuracy_in_any_precision(precision):
    said = [random_transcript(random.Random(0), 30, 20, 4)]
    numerators, bigram = graphs.numerators(said), random_bigram(20)
    log_probs = (12 * torch.randn(1, 400, 20)).log_softmax(-1).half()
    exact, rough = log_probs.double().requires_grad_(), log_probs.float().requires_grad_()
    (wanted := mmi_losses(exact, [400], numerators, bigram)).backward()
    numerics = Numerics(precision)
    with numerics.kernels(torch.nn.Identity(), CPU), numerics.forward(CPU):
        (found := mmi_losses(rough, [400], numerators, bigram.float())).backward()
        assert mmi_losses(log_probs, [400], numerators, bigram.float()) == found
    assert found.dtype == torch.float32 and found.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert (rough.grad - exact.grad).norm() < 0.005 * exact.grad.norm()


def test_c10_a_pair_of_phones_that_training_never_saw_has_a_finite_loss():
    lexicon = Lexicon.of(None, ["ab ab", "c"], "lower")
    bigram = graphs.bigram(["ab ab", "c"], lexicon)
    assert torch.allclose(bigram.exp().sum(1), torch.ones(lexicon.classes))
    [(a, b, c)] = lexicon.ways("abc")
    assert bigram[a, b] > bigram[b, c] + 1
    numerators = graphs.numerators([lexicon.said("bca never-spelled")])
    assert mmi_losses(torch.randn(1, 9, lexicon.classes), [9], numerators, bigram).isfinite()


def test_memory_follows_frames_times_states_and_not_the_denominators_arcs():
    def peak(frames, words, classes):
        numerators = graphs.numerators([[[(2, 3, 4)]] * words] * 2)
        scores, bigram = torch.randn(2, frames, classes), random_bigram(classes).float()
        with LiveBytes(0, None) as counter:
            mmi_losses(scores, [frames] * 2, numerators, bigram)
        return counter.peak

    usual = peak(150, 6, 20)
    assert max(peak(300, 6, 20), peak(150, 12, 20), peak(150, 6, 40)) < 2.1 * usual


def test_no_value_is_read_from_the_device():
    numerators = graphs.numerators([[[(2, 3)], [(3,), (2,)]]])
    on_meta = type(numerators)(numerators.phones.to("meta"), numerators.neighbours.to("meta"))
    scores = torch.zeros(1, 5, CLASSES, device="meta", requires_grad=True)
    mmi_losses(scores, [5], on_meta, random_bigram().to("meta")).sum().backward()
    assert scores.grad.shape == scores.shape
