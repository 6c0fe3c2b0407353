"""Estimating n-gram models with ``halfstep lm``, and reading ARPA and binary ones."""

# ruff: noqa: RUF001

import gzip
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from halfstep import Options
from halfstep.data.text import arpa
from halfstep.decoding import kneser_ney
from halfstep.decoding.language import NATS
from halfstep.recipes.common import corpora, language_models
from halfstep.runtime.errors import UsageError

HERE = Path(__file__).parent


def zipf_text(sentences, seed=0):
    rng = random.Random(seed)
    words = [f"w{n}" for n in range(300)]
    odds = [1 / (n + 1) ** 1.5 for n in range(300)]
    return [rng.choices(words, odds, k=rng.randint(1, 8)) for _ in range(sentences)]


def write_arpa(tmp_path, sentences, order):
    path = tmp_path / f"{order}.arpa"
    path.write_text("".join(kneser_ney.arpa(sentences, order)))
    return path


def textbook_scorer(sentences, order):
    """Chen and Goodman's formulas, word for word, as a function that scores a sentence."""
    padded = [("<s>", *sentence, "</s>") for sentence in sentences]
    raw = Counter()
    for sentence in padded:
        for n in range(1, order + 1):
            raw.update(sentence[i : i + n] for i in range(len(sentence) - n + 1))
    predecessors = Counter(gram[1:] for gram in raw)
    counts = {}
    for gram, count in raw.items():
        keeps_raw_count = len(gram) == order or gram[0] == "<s>"
        counts[gram] = count if keeps_raw_count else predecessors[gram]
    del counts["<s>",]
    uniform = 1 / len([*(gram for gram in counts if len(gram) == 1), "<unk>"])
    discounts = {}
    for n in range(1, order + 1):
        t = Counter(count for gram, count in counts.items() if len(gram) == n)
        y = t[1] / (t[1] + 2 * t[2])
        discounts[n] = [0, *(k - (k + 1) * y * t[k + 1] / t[k] for k in (1, 2, 3))]

    def probability(context, word):
        lower = probability(context[1:], word) if context else uniform
        following = {g[-1]: c for g, c in counts.items() if g[:-1] == context}
        if not following:
            return lower
        taken = {w: discounts[len(context) + 1][min(c, 3)] for w, c in following.items()}
        own = following.get(word, 0) - taken.get(word, 0)
        return (own + sum(taken.values()) * lower) / sum(following.values())

    def score(sentence):
        s = ("<s>", *sentence, "</s>")
        return sum(
            math.log(probability(s[max(i - order + 1, 0) : i], s[i])) for i in range(1, len(s))
        )

    return score


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_kenlm_reads_the_probabilities_of_the_textbooks_formulas(tmp_path, order):
    text = zipf_text(600)
    model = language_models.load(write_arpa(tmp_path, text, order))
    score = textbook_scorer(text, order)
    for sentence in [*text[:5], *zipf_text(10, seed=1), ["w0", "novel", "w1"]]:
        assert model.score(sentence) == pytest.approx(score(sentence), abs=1e-4)


@pytest.mark.parametrize("order", range(1, 7))
@pytest.mark.parametrize("text", [[["a"]], [["a", "b"]] * 9, [["<unk>", "é"]], zipf_text(40)])
def test_every_context_sums_to_one_however_tiny_the_text(tmp_path, text, order):
    model = language_models.load(write_arpa(tmp_path, text, order))
    kenlm = model.kenlm
    state = kenlm.start(False)
    for word in [*text[0], "novel", text[0][0]]:
        logs = [kenlm.score(state, n)[1] for n in (0, *model.numbers.values())]
        total = sum(math.exp(NATS * log) for log in (*logs, kenlm.finish(state)[1]))
        assert total == pytest.approx(1, abs=1e-4)
        state = kenlm.score(state, model.number(word))[0]


def test_the_command_normalises_text_and_never_overwrites(cli, tmp_path):
    clean = tmp_path / "clean.txt"
    clean.write_text("don't stop\nstop now\n")
    messy = tmp_path / "messy.txt"
    messy.write_bytes("<s> Don't,  stop! </s>\r\n\r\nStop now.".encode("utf-16"))
    status, expected, _ = cli("lm", clean, "--order", 2)
    assert status == 0
    assert "\tdon't stop\n" in expected
    out = tmp_path / "new" / "lm.arpa.gz"
    assert cli("lm", messy, "--order", 2, "--out", out)[0] == 0
    assert gzip.decompress(out.read_bytes()).decode() == expected
    empty = tmp_path / "empty.txt"
    empty.write_text("...\n")
    noise = tmp_path / "noise.txt"
    noise.write_bytes(bytes(range(1, 128)) * 9)
    kaldi = tmp_path / "text"
    kaldi.write_text("a-1 don't stop\na-2 stop now\n")
    assert cli("lm", kaldi, "--order", 2)[1] == expected
    for arguments, cause in [
        ((clean, "--out", out), "exists already"),
        ((clean, "--order", 7), "from 1 to 6"),
        ((empty,), "no word"),
        ((out,), "a language model already"),
        ((noise,), "binary data"),
        ((tmp_path / "gone.txt",), "gone.txt"),
    ]:
        status, _, message = cli("lm", *arguments)
        assert status == 2
        assert cause in message


def test_a_corpus_gives_only_the_text_that_a_run_trains_on(cli, tmp_path):
    rows = [f"{n}.wav,word{n},{'train' if n < 40 else 'test'}" for n in range(50)]
    listed = tmp_path / "list.txt"
    listed.write_text("\n".join(["path,text,split", *rows]))
    cli("lm", listed, "--out", tmp_path / "lm.arpa")
    words = {word for word in arpa.vocabulary(tmp_path / "lm.arpa") if "<" not in word}
    assert len(words) == 38
    assert words < {f"word{n}" for n in range(40)}


def test_of_several_corpora_it_leaves_out_what_a_run_on_them_all_holds_out(cli, tmp_path):
    lists = tuple(tmp_path / f"{name}.csv" for name in "ab")
    for path in lists:
        rows = [f"{path.stem}{n}.wav,{path.stem}{n},{path.stem}{n % 15}" for n in range(200)]
        path.write_text("\n".join(["path,text,speaker", *rows]))
    cli("lm", *lists, "--out", tmp_path / "lm.arpa")
    trained = {u.text for u in corpora.for_training(Options(data=lists))[0].utterances}
    assert {word for word in arpa.vocabulary(tmp_path / "lm.arpa") if "<" not in word} == trained


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\t", "  ").replace("\n", " \n").encode(),
        lambda text: f"Format:\n\\data\\\nngram 1=nr\n\\1-grams:\np wd\n\\end\\\n\n{text}".encode(),
        lambda text: text.replace("w", "W").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_an_arpa_file_reads_alike_however_it_was_saved(tmp_path, monkeypatch, change, large):
    text = zipf_text(50)
    clean = write_arpa(tmp_path, text, 3)
    expected = language_models.load(clean).score(text[0])
    monkeypatch.setattr(arpa, "_SMALL_BYTES", 0 if large else 1 << 20)
    saved = tmp_path / "saved.lm"
    saved.write_bytes(change(clean.read_text()))
    assert language_models.load(saved).score(text[0]) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: text.rindex("\n", 0, len(text) // 2)], "cut short"),
        (lambda text: text.replace("\n-", "\nx", 1), "line 7 is not"),
        (lambda text: "just some words\n", "not an ARPA or KenLM model"),
        (lambda text: text.replace("\tw0 w0\t", "\tw0 stranger\t"), "KenLM cannot read"),
    ],
)
def test_a_damaged_model_is_refused_with_its_cause(tmp_path, change, cause):
    path = write_arpa(tmp_path, zipf_text(50), 3)
    path.write_text(change(path.read_text()))
    with pytest.raises(UsageError, match=cause):
        language_models.load(path)


@pytest.mark.parametrize("kind", ["probing", "trie"])
def test_kenlms_binary_forms_give_their_words_and_scores(tmp_path, kind):
    """The files are what KenLM's build_binary makes of this text's trigram."""
    text = [["do", "re", "mi"], ["do", "mi"], ["fa", "so", "do"]]
    expected = language_models.load(write_arpa(tmp_path, text, 3))
    binary = HERE / f"tones.{kind}.bin"
    actual = language_models.load(binary)
    assert actual.numbers.keys() == expected.numbers.keys()
    assert actual.score(["do", "re", "so"]) == pytest.approx(expected.score(["do", "re", "so"]))
    cut = tmp_path / "cut.bin"
    cut.write_bytes(binary.read_bytes()[:200])
    with pytest.raises(UsageError, match="cut short"):
        language_models.load(cut)


@pytest.mark.parametrize("marks", [[], ["<s>"], ["</s>"]])
def test_a_model_without_sentence_marks_gets_them(marks, tmp_path):
    unigrams = [f"-0.3\t{word}\t-0.1\n" for word in ["shut", "gate", *marks]]
    header = f"\\data\\\nngram 1={len(unigrams)}\nngram 2=1\n\n\\1-grams:\n"
    path = tmp_path / "lm.arpa"
    path.write_text(header + "".join(unigrams) + "\n\\2-grams:\n-0.1\tshut gate\n\n\\end\\\n")
    model = language_models.load(path)
    assert model.score(["shut", "gate"]) - model.score(["gate", "shut"]) == pytest.approx(
        0.3 * NATS
    )


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("İzmir uzak\nizmir\nIşık\nışık", {}, "izmir uzak ışık"),
        ("İZMİR\nIŞIK", {}, "İZMİR IŞIK"),
        ("ILIK", {"language": "tr"}, "ILIK"),
        ("Sayf sayf ha*A sA}il", {"normalise": False}, "Sayf sayf ha*A sA}il"),
        ("<s> a [noise] <UNK> b <COMMA> </s>", {}, "a b"),
        ("我们今天去学校。", {}, "我们 今天 去 学校"),
        ("我们 今天 去学校", {}, "我们 今天 去学校"),
    ],
)
def test_a_text_is_normalised_as_transcripts_are(text, settings, words, tmp_path):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    language_models.write([tmp_path / "text.txt"], 1, tmp_path / "lm.arpa", **settings)
    assert set(arpa.vocabulary(tmp_path / "lm.arpa")) == {"<s>", "</s>", "<unk>", *words.split()}
