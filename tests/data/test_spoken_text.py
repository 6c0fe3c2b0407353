"""A synthesizer's text front end: cleaning, phonemes and splitting into sentences."""

import shutil

import pytest

from halfstep import UsageError
from halfstep.data.text import english, espeak, pronouncing, symbols
from halfstep.data.text.symbols import Symbols


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Dr. Who, 1963", "doctor who, nineteen sixty-three"),
        ("£1.01, €20 & $0", "one pound, one penny, twenty euros  and  zero dollars"),
        ("the 102nd: 5%", "the one hundred and second: five percent"),
        ("1,2,3 and 1,000", "one,two,three and one thousand"),
        ("MP3 “Œuvre”", 'mp three "oeuvre"'),
        ("1" * 5000, " ".join(["one"] * 5000)),
    ],
    ids=range(6),
)
def test_english_is_spelled_out(written, spoken):
    assert english.clean(written) == spoken


def test_other_languages_keep_their_letters_and_digits():
    assert Symbols(language="de").clean("Dr.  Müller, 3") == "dr. müller, 3"
    assert symbols.looks_english(["a café " * 3 + "plain " * 400])
    assert not symbols.looks_english(["Die Tür ist grün"])


def test_a_dictionary_gives_phones_and_leaves_unknown_words_as_letters(tmp_path):
    lines = ";;; notes\r\nIT'S  IH1 T S\r\nIT'S(2)  IH0 T S\r\nok 0.9 OW2 K EY1 # short\r\n"
    (tmp_path / "words").write_text(lines)
    table = Symbols(dictionary=pronouncing.read_dictionary(tmp_path / "words"))
    [spelled] = table.spell([table.clean("It's OK, Bo {Z IY1}")])
    assert "|".join(spelled) == "@IH1|@T|@S| |@OW2|@K|@EY1|,| |b|o| |@Z|@IY1"
    assert table.extended([spelled]).encode(["b", "?"]) == [12, 1]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_espeak_gives_a_text_the_same_phonemes_alone_and_among_others():
    texts = ["nine, two!", "-w x", "word " * 300, "...", "nine"]
    ipa = espeak.phonemize(texts, "en-us")
    assert ipa == [espeak.phonemize([text], "en-us")[0] for text in texts]
    assert ipa[0].startswith(f"{ipa[4]}, t")
    assert ipa[0].endswith("!")
    assert "aɪ" in ipa[4]  # noqa: RUF001
    with pytest.raises(UsageError, match="no voice 'xx-none'"):
        espeak.phonemize(texts, "xx-none")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a b. c? d", ["a b.", "c?", "d"]),
        ("one two, three four five, six", ["one two,", "three four five,", "six"]),
        ("aa bb cc dd ee ff gg hh", ["aa bb cc dd ee", "ff gg hh"]),
        ("你好。" + "界" * 20, ["你好。", "界" * 16, "界" * 4]),
        ("x" * 12 + " {AA BB}", ["x" * 12, "{AA BB}"]),
    ],
)
def test_long_text_is_cut_at_sentences_then_clauses_then_words(text, parts):
    assert list(symbols.sentences(text, 16)) == parts
