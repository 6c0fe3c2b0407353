"""Aligning texts with made-up model outputs, in which every word's place is known."""

import itertools
import string
import tracemalloc

import numpy as np
import pytest

from halfstep.data.text import written
from halfstep.data.text.written import Break
from halfstep.decoding.alignment import viterbi, with_text
from halfstep.decoding.alignment.frames import Frames, record_type
from halfstep.decoding.alignment.outcome import NoMatch
from halfstep.decoding.words import Word

LETTERS = string.ascii_lowercase
FRAME_SECONDS = 0.02
LETTER_FRAMES = 4


def sentences(count, seed=0, vocabulary=400):
    words_rng = np.random.default_rng(1000)
    words = [
        "".join(words_rng.choice(list(LETTERS), words_rng.integers(3, 8)))
        for _ in range(vocabulary)
    ]
    rng = np.random.default_rng(seed)
    return [
        " ".join(rng.choice(words, rng.integers(5, 11))).capitalize() + "." for _ in range(count)
    ]


def record(path, script, error_share=0.0, lag=1):
    """Make the frames of a script of phrases and pauses in seconds, and give the true words.

    A pause of 0.5 s follows each phrase. Each letter is emitted ``lag`` frames into its sound.
    """
    rng = np.random.default_rng(0)
    best = [0] * 20
    loud = [False] * 20
    words = []
    for part in script:
        for word in part.split() if isinstance(part, str) else ():
            start = len(best) * FRAME_SECONDS
            for letter in filter(str.isalpha, word.lower()):
                frames = [0] * LETTER_FRAMES
                is_error = rng.random() < error_share
                frames[lag] = rng.integers(1, 27) if is_error else LETTERS.index(letter) + 1
                best += frames
            words.append(Word(word, start, len(best) * FRAME_SECONDS))
        if isinstance(part, str):  # the last sound is drawn out, and fades into the noise
            best += [0] * 4
            words[-1] = Word(words[-1].text, words[-1].start, len(best) * FRAME_SECONDS + 0.03)
        loud += [True] * (len(best) - len(loud))
        pause = round((0.5 if isinstance(part, str) else part) / FRAME_SECONDS)
        best += [0] * pause
        loud += [False] * pause
    records = np.empty(len(best), record_type(27))
    records["log_probs"] = np.where(np.array(best)[:, None] == np.arange(27), 0, -9)
    records["levels"] = np.where(loud, -20, -60)[:, None, None]
    records.tofile(path / "frames")
    return Frames(path / "frames", 27, FRAME_SECONDS, silent_classes=(0,)), words


def spell(word):
    letters = word.lower().strip(".,")
    if not set(letters) <= set(LETTERS):
        return ()
    return (tuple(LETTERS.index(letter) + 1 for letter in letters),)


def align(frames, text, max_seconds=15.0, min_confidence=0.05):
    words = written.of_transcript(text) if isinstance(text[0], str) else written.of_cues(text)
    spellings = [spell(word.bare) for word in words]
    return with_text.align(frames, words, spellings, max_seconds, min_confidence)


def texts_of_right_segments(outcome, true_words):
    """Check that each segment holds just its words, and whole."""
    for segment in outcome.segments:
        inside = [
            w for w in true_words if w.end > segment.start + 1e-6 and w.start < segment.end - 1e-6
        ]
        assert " ".join(word.text for word in inside) == segment.text
        assert segment.start <= inside[0].start + 1e-6 and inside[-1].end <= segment.end + 1e-6
    return [segment.text for segment in outcome.segments]


def cheapest_cost(frames, text):
    """The cost of the best path, by a plain recursion over frames."""
    best = {("after", 0): 0.0}
    count = len(text.spellings)
    for time in range(len(frames.edge)):
        for word in range(count + 1):  # the moves that take no time
            edge = frames.edge[time] + text.edge[word]
            skipped = best.get(("lost", word - 1), np.inf) + (text.skip[word - 1] if word else 0)
            started = best.get(("after", word), np.inf) + edge
            best["lost", word] = min(best.get(("lost", word), np.inf), skipped, started)
            best["found", word] = min(best.get(("found", word), np.inf), best["lost", word] + edge)
        if time == len(frames.mismatch):
            return min(best.get(("after", count), np.inf), best["found", count])

        moves = []
        for (kind, word, *place), cost in best.items():
            if kind == "lost":
                moves.append((("lost", word), cost + frames.mismatch[time]))
            elif kind in ("after", "found"):
                moves.append(((kind, word), cost + frames.between_words[time]))
                for units in text.spellings[word] if word < count else ():
                    moves.append((("unit", word, units), cost + frames.classes[time, units[0]]))
            else:
                [units] = place  # those that are left, the current one first
                if kind == "unit":
                    moves.append((("unit", word, units), cost + frames.classes[time, units[0]]))
                if len(units) > 1:
                    moves.append((("blank", word, units), cost + frames.inside_word[time]))
                if len(units) > 1 and (kind == "blank" or units[0] != units[1]):
                    moves.append((("unit", word, units[1:]), cost + frames.classes[time, units[1]]))
        ended = [
            (state, cost) for state, cost in moves if state[0] == "unit" and len(state[2]) == 1
        ]
        moves += [(("after", state[1] + 1), cost) for state, cost in ended]
        best = dict(sorted(moves, key=lambda move: -move[1]))
    raise AssertionError


@pytest.mark.parametrize("seed", range(40))
def test_the_search_agrees_with_a_plain_recursion(seed):
    rng = np.random.default_rng(seed)
    time = rng.integers(1, 25)
    count = rng.integers(0, 6)
    costs = rng.uniform(0, 3, (3, time))
    frames = viterbi.FrameCosts(rng.uniform(0, 3, (time, 3)), *costs, rng.uniform(0, 2, time + 1))
    spellings = [
        tuple(tuple(rng.integers(0, 3, rng.integers(1, 4))) for _ in range(rng.integers(0, 3)))
        for _ in range(count)
    ]
    text = viterbi.TextCosts(spellings, rng.uniform(0, 3, count), rng.uniform(0, 2, count + 1))
    path = viterbi.best_path(frames, text)

    assert path.cost == pytest.approx(cheapest_cost(frames, text))
    for word, next_word in itertools.pairwise(path.placed):
        assert word.start < word.end <= next_word.start
        assert next_word.word == word.word + 1 or next_word.word in path.mismatches
    if not path.mismatches:
        lead = frames.between_words[: path.placed[0].start if count else time].sum()
        assert lead + sum(w.cost + w.cost_after for w in path.placed) == pytest.approx(path.cost)


@pytest.mark.parametrize("error_share", [0, 0.15])
def test_headings_and_missing_and_skipped_passages_are_reported_and_left_out(tmp_path, error_share):
    said = sentences(60)
    unread = sentences(5, seed=1)
    frames, words = record(tmp_path, said, error_share)
    text = [
        "Chapter one",
        "",
        *said[2:20],
        *unread[:3],
        *said[20:30],
        *said[33:45],
        *unread[3:],
        *said[47:],
    ]
    outcome = align(frames, text)

    assert texts_of_right_segments(outcome, words) == said[2:30] + said[33:45] + said[47:]
    assert [(part.cause, part.text, part.line) for part in outcome.left_out] == [
        ("text and speech that differ", "Chapter one", 1),
        ("text that is not spoken", " ".join(unread[:3]), 21),
        ("speech that is not in the text", "", None),
        ("text and speech that differ", " ".join(unread[3:]), 46),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("has_speech", [False, True])
@pytest.mark.parametrize("has_text", [False, True])
def test_gaps_that_are_too_long_to_search_harm_nothing(tmp_path, has_speech, has_text):
    said = sentences(20)
    gap = sentences(40, seed=1) if has_speech else [150.0]
    unread = sentences(60, seed=2) if has_text else []
    frames, words = record(tmp_path, [*gap, *said[:10], *gap, *said[10:], *gap])
    outcome = align(frames, [*unread, *said[:10], *unread, *said[10:], *unread])
    assert texts_of_right_segments(outcome, words) == said


@pytest.mark.parametrize(
    "text", [sentences(6) * 25, sentences(150, vocabulary=5)], ids=["loop", "digits"]
)
def test_a_text_that_repeats_itself_is_aligned(tmp_path, text):
    frames, words = record(tmp_path, text)
    outcome = align(frames, text[:70] + text[72:])
    assert len(texts_of_right_segments(outcome, words)) == 148


@pytest.mark.parametrize("wrong", [[], ["wrong"], ["wrong", "kept"], ["слово"]])
def test_no_segment_has_a_wrong_or_missing_word(tmp_path, wrong):
    said = sentences(20)
    said[10] = "Here the word kept stands between others."
    frames, words = record(tmp_path, said)
    text = list(said)
    text[10] = " ".join(["Here the word", *wrong, "stands between others."])
    assert texts_of_right_segments(align(frames, text), words) == said[:10] + said[11:]


@pytest.mark.parametrize("count", [1, 5, 60])
def test_another_text_is_refused(tmp_path, count):
    frames, _ = record(tmp_path, sentences(count))
    with pytest.raises(NoMatch, match="does not match its text"):
        align(frames, sentences(count, seed=1))


def test_silence_is_refused(tmp_path):
    frames, _ = record(tmp_path, [3.0])
    with pytest.raises(NoMatch, match="hears no speech"):
        align(frames, sentences(1))


def test_a_long_sentence_is_cut_in_its_pauses_and_best_at_a_comma(tmp_path):
    phrases = ["One long sentence", "that goes onward,", "and then further", "until its end."]
    frames, words = record(tmp_path, phrases)
    text = [" ".join(phrases)]
    assert texts_of_right_segments(align(frames, text), words) == text
    halves = [" ".join(phrases[:2]), " ".join(phrases[2:])]
    assert texts_of_right_segments(align(frames, text, max_seconds=5), words) == halves


def test_speech_without_a_pause_is_still_kept_within_the_limit(tmp_path):
    text = [" ".join(sentences(6))]
    frames, _ = record(tmp_path, text)
    segments = align(frames, text, max_seconds=4).segments
    assert " ".join(segment.text for segment in segments) == text[0]
    assert max(segment.end - segment.start for segment in segments) <= 4


def test_each_cue_is_a_segment_wherever_the_pauses_are(tmp_path):
    frames, _ = record(tmp_path, ["First words.", "Then more without any pause", "at all."])
    cues = [(2, "First words. Then more"), (6, "without"), (10, "any pause at all.")]
    assert [(each.line, each.text) for each in align(frames, cues).segments] == cues


@pytest.mark.parametrize("lag", [0, 3])
def test_word_times_do_not_depend_on_how_late_the_model_emits(tmp_path, lag):
    said = sentences(15)
    frames, words = record(tmp_path, said, lag=lag)
    found = [word for segment in align(frames, said).segments for word in segment.words]
    assert [word.start for word in found] == pytest.approx(
        [word.start for word in words], abs=0.011
    )
    assert [word.end for word in found] == pytest.approx([word.end for word in words], abs=0.011)


def test_confidence_falls_with_the_models_errors_and_can_filter(tmp_path):
    said = sentences(20)
    frames, _ = record(tmp_path, said)
    assert {segment.confidence for segment in align(frames, said).segments} == {1}
    frames, _ = record(tmp_path, said, error_share=0.15)
    confidences = [segment.confidence for segment in align(frames, said).segments]
    limit = np.median(confidences)
    assert limit < 0.6
    assert len(align(frames, said, min_confidence=limit).segments) == 10
    with pytest.raises(NoMatch, match="Lower --min-confidence"):
        align(frames, said, min_confidence=1)


@pytest.mark.slow
def test_work_and_memory_grow_no_faster_than_the_length(tmp_path, monkeypatch):
    cells = []
    search = viterbi.best_path

    def counting(frames, text):
        cells[-1] += len(frames.edge) * len(text.edge)
        return search(frames, text)

    monkeypatch.setattr(viterbi, "best_path", counting)
    peaks = []
    for count in (100, 400):
        said = sentences(count)
        frames, _ = record(tmp_path, said)
        cells.append(0)
        tracemalloc.start()
        assert len(align(frames, said).segments) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert cells[1] < 4.5 * cells[0]
    assert peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize(
    "line",
    [
        '"Well," she said -- twice--and left\u2014for good. [door slams]',
        "\u2014 [in French] « Oui ! » * * *",
        "今天天气很好。我们走吧",
        "It costs $5 & more\u2026",
    ],
)
def test_words_add_up_to_the_text_as_it_was_written(line):
    words = written.of_transcript([line])
    assert written.text_of(words) == line
    assert not any("slams" in word.bare or "French" in word.bare for word in words)


def test_breaks_follow_punctuation_and_short_lines_but_not_wrapping():
    def breaks(*lines):
        return {w.text: w.break_after for w in written.of_transcript(lines) if w.break_after}

    assert breaks(
        "The Heading",
        "Mr. J. Smith went down to the river, and",
        'there he asked: "Who is it?" Nobody had',
        "an answer.",
    ) == {
        "Heading": Break.SENTENCE,
        "river,": Break.CLAUSE,
        "asked:": Break.CLAUSE,
        'it?"': Break.SENTENCE,
        "answer.": Break.SENTENCE,
    }
    assert breaks("ONE LINE HERE", "AND THE NEXT") == dict.fromkeys(
        ["HERE", "NEXT"], Break.SENTENCE
    )
