import json
import random
from dataclasses import replace

import pytest
from piper_voices import needs_espeak, piper_folder, run_piper

from halfstep.data.text import piper_phonemes
from halfstep.data.text.piper_symbols import PiperSymbols
from halfstep.runtime.errors import UsageError

IDS_IN_PIPER = """
import json, sys
from piper import PiperConfig, PiperVoice
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
results = []
for language, texts, clusters in json.load(sys.stdin):
    config = PiperConfig.from_dict({
        "audio": {"sample_rate": 22050}, "espeak": {"voice": language}, "num_symbols": 256,
        "num_speakers": 1, "phoneme_id_map": DEFAULT_PHONEME_ID_MAP, "vowel_clusters": clusters,
    })
    voice = PiperVoice(session=None, config=config)
    results.append([[voice.phonemes_to_ids(s) for s in voice.phonemize(t) if s] for t in texts])
print(json.dumps(results))
"""
TEXTS = {
    "en": [
        'He said "no, never" (twice) -- and left... Then what? Fine; thanks: bye!',
        "Dr. Smith paid $3.50 at 10:30, i.e. 1,000 times. mr. jones did. U.S.A. is big.",
        "One.\nTwo\nthree\n\nFour.\n\nWait… no — 'Quoted,' he said. \"Go.\" Then,",
        "The façade [[ həloʊ ]] there. cat[[a]]dog [[a]] [[b]]",
    ],
    "de": ["Die Familie ist am 3. Mai in München. „Wirklich?“, fragte er. Das Meeting ist cool."],
    "fr": ["Il y a 2 ans, la vie était belle ; non ? « Oui ! » dit-il."],
    "es": ["¿Qué tal? ¡Muy bien, gracias!"],
    "hi": ["नमस्ते, आप कैसे हैं? मैं ठीक हूँ। धन्यवाद।"],
    "fa": ["سلام، خوبی؟ بله."],
    "cmn": ["你好\uff0c世界。今天好吗\uff1f好"],
}


def _our_ids(symbols, texts):
    """Give the ids of each text's sentences, from one run of espeak-ng."""
    phonemized = piper_phonemes.phonemize(texts, symbols.language)
    return [[symbols.encode(list(sentence)) for sentence in own] for own in phonemized]


def _random_texts(count):
    draw = random.Random(0)
    words = ["cat", "Dog", "I", "the", "Mr", "12", "e.g", "it's", "end"]
    marks = [" ", " ", ", ", ". ", "? ", "! ", "; ", ": ", ",", "... ", '" ', " (", " — ", "?!"]
    return [
        "".join(draw.choice(words) + draw.choice(marks) for _ in range(draw.randint(1, 6)))
        for _ in range(count)
    ]


@pytest.mark.slow
def test_with_the_same_espeak_every_id_is_pipers(monkeypatch):
    texts = TEXTS | {"en-us": _random_texts(500)}
    clusters = [["a", "\u026a"], ["o", "ʊ"]]
    asked = [[language, own, []] for language, own in texts.items()]
    asked.append(["en-us", ["I know my boat."], clusters])
    *theirs, [with_clusters] = json.loads(run_piper("-c", IDS_IN_PIPER, given=asked))

    [library] = (piper_folder() / "piper").glob("espeakbridge*.so")
    monkeypatch.setenv(piper_phonemes.LIBRARY_VARIABLE, str(library))
    monkeypatch.setenv("ESPEAK_DATA_PATH", str(library.parent))
    for (language, own), expected in zip(texts.items(), theirs, strict=True):
        assert _our_ids(PiperSymbols.of_phonemes(language), own) == expected, language
    symbols = PiperSymbols.of_phonemes("en-us")
    ids = symbols.ids | {"a\u026a": [161], "oʊ": [165]}
    symbols = replace(symbols, ids=ids, clusters=tuple(clusters))
    assert list(map(symbols.encode, symbols.sentences(["I know my boat."]))) == with_clusters
    assert {161, 165} <= set(with_clusters[0])


@needs_espeak
@pytest.mark.corpora
def test_the_installed_espeak_gives_pipers_ids_for_nearly_all_english(shared):
    rows = (shared / "data/kathleen/train.tsv").read_text().splitlines()[1:]
    texts = [row.split("\t")[1] for row in rows]
    [theirs] = json.loads(run_piper("-c", IDS_IN_PIPER, given=[["en-us", texts, []]]))
    ours = _our_ids(PiperSymbols.of_phonemes("en-us"), texts)
    assert sum(own == other for own, other in zip(ours, theirs, strict=True)) > 0.99 * len(texts)


@needs_espeak
def test_phonemes_come_in_sentences_with_their_clauses_marks():
    symbols = PiperSymbols.of_phonemes("en-us")
    sentences = symbols.sentences(["The end, more: yes? [[a]] No"])
    expected = ["ðɪʲ ˈɛnd, mˈɔːɹ: jˈɛs? a nˈoʊ"]  # noqa: RUF001
    assert list(map("".join, sentences)) == expected
    assert list(map("".join, symbols.sentences(["No. No!"]))) == ["nˈoʊ.", "nˈoʊ!"]  # noqa: RUF001
    assert symbols.spell(["No. No!", ""]) == [list("nˈoʊ.nˈoʊ!"), []]  # noqa: RUF001
    assert replace(symbols, replacements={"n": ["m", "m"]}).spell(["No"])[0][:2] == ["m", "m"]


@needs_espeak
def test_a_missing_voice_or_library_is_named(monkeypatch):
    with pytest.raises(UsageError, match="no voice 'xx-none'"):
        PiperSymbols.of_phonemes("xx-none").spell(["a"])
    monkeypatch.setenv(piper_phonemes.LIBRARY_VARIABLE, "no-such-library")
    with pytest.raises(UsageError, match="apt install espeak-ng"):
        PiperSymbols.of_phonemes("en").spell(["a"])


def test_letters_are_decomposed_and_new_ones_take_the_next_ids():
    symbols = PiperSymbols.of_letters("de")
    [spelling] = symbols.spell(["Ä 1"])
    assert "".join(spelling) == "a\u0308 eins"
    symbols = symbols.extended([["a"]]).extended([spelling])
    assert symbols.ids["a"] == [3]
    assert symbols.size == 10
    assert symbols.missing([["a", "z"]]) == ["z"]
    assert symbols.encode(["a", "z", "a"]) == [1, 0, 3, 0, 3, 0, 2]
