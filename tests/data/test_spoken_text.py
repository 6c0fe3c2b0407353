"""A synthesizer's text front end: cleaning, phonemes and splitting into sentences."""

# ruff: noqa: RUF001

import shutil

import pytest

from halfstep import UsageError
from halfstep.data.text import espeak, lexicon, pronouncing
from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.sentences import sentences
from halfstep.data.text.symbols import Symbols


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Dr. Who, 1963", "doctor who, nineteen sixty-three"),
        ("£1.01, €20 & $0", "one pound, one penny, twenty euros and zero dollars"),
        ("the 102nd: 5%", "the one hundred and second: five percent"),
        ("1,2,3 and 1,000", "one,two,three and one thousand"),
        ("MP3 “Œuvre”", 'mp three "oeuvre"'),
        ("3,100,021", "three million, one hundred thousand twenty-one"),
        ("$1.5 million", "one dollar, five cents million"),
        ("1" * 5000, " ".join(["one"] * 5000)),
    ],
    ids=range(8),
)
def test_a_voice_of_version_1_cleans_its_transcripts_as_it_always_did(written, spoken):
    assert Symbols(version=1).clean(written) == spoken


def test_a_voice_of_version_1_speaks_new_text_with_the_right_amounts():
    def said(symbols, text):
        return symbols.clean(symbols.spell_numbers(text).text)

    assert said(Symbols(version=1), "$1.5 million") == "one point five million dollars"
    assert said(Symbols(language="de", version=1), "Dr.  Müller, 3") == "dr. müller, drei"
    with_digits = Symbols(table=("_", "~", "3"), language="de", version=1)
    assert said(with_digits, "Dr.  Müller, 3") == "dr. müller, 3"


@pytest.mark.parametrize(
    ("language", "written", "cleaned"),
    [
        (
            "en",
            "Dr. Müller [cough] paid £1.01 {AH0 2}",
            "doctor muller paid one pound, one penny {AH0 2}",
        ),
        ("de", "Dr.  Müller, 3", "dr. müller, drei"),
        ("tr", "IŞIK İzmir 3", "ışık izmir üç"),
        ("sw", "Nina watoto 3", "nina watoto tatu"),
        ("yo", "Mo ní 3", "mo ní 3"),
        ("other", "Nina watoto 3", "nina watoto 3"),
    ],
)
def test_a_transcript_is_cleaned_in_its_own_language(language, written, cleaned):
    assert Symbols(language=language).clean(written) == cleaned


def test_the_second_word_of_an_entry_is_no_phone(tmp_path):
    path = tmp_path / "lexicon.txt"
    path.write_text("new\tn u\nNew York\tn u j O k\ncat\tk { t\ndog\td O g\nno n o\n")
    entries = lexicon.read(path, Normaliser())
    assert (entries["new"], entries["no"]) == ([("n", "u")], [("n", "o")])
    assert lexicon.read(path, Normaliser(version=1))["new"][1][0] == "York"


def test_a_tag_with_numbers_is_not_spoken():
    symbols = Symbols()
    assert symbols.clean(symbols.spell_numbers("a [at 00:01:23] b").text) == "a b"


@pytest.mark.parametrize(
    ("dictionary", "text", "expected"),
    [
        ({"किताब": "k i t a b", "क": "k"}, "किताब।", "@k @i @t @a @b ।"),
        ({"col·legi": "k O", "col": "x"}, "(col·legi)", "( @k @O )"),
        ({"it's": "I t s", "a": "@"}, "'it's-a-b'", "' @I @t @s - @@ - b '"),
        (
            {"银行": "yin2 hang2", "行": "xing2", "不": "bu4"},
            "银行不行",
            "@yin2 @hang2 @bu4 @xing2",
        ),
    ],
)
def test_a_dictionary_finds_the_words_of_any_script(dictionary, text, expected):
    assert Symbols(language="other", dictionary=dictionary).spell([text]) == [expected.split()]


def test_without_normalising_every_character_is_a_symbol():
    symbols = Symbols(language="ar", normalise=False)
    text = "Hal~ {ibn sA}il_ 3"
    [spelled] = symbols.spell([symbols.clean(text)])
    symbols = symbols.extended([spelled])
    ids = symbols.encode(spelled)
    assert "".join(symbols.table[number][-1] for number in ids[:-1]) == text
    assert ids[-1] not in ids[:-1], "the end of the text has a symbol of its own"


def test_a_dictionary_gives_phones_and_leaves_unknown_words_as_letters(tmp_path):
    lines = ";;; notes\r\nIT'S  IH1 T S\r\nIT'S(2)  IH0 T S\r\nok 0.9 OW2 K EY1 # short\r\n"
    (tmp_path / "words").write_text(lines)
    table = Symbols(dictionary=pronouncing.read_dictionary(tmp_path / "words", Normaliser()))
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
    assert "aɪ" in ipa[4]
    with pytest.raises(UsageError, match="no voice 'xx-none'"):
        espeak.phonemize(texts, "xx-none")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a b. c? d", ["a b.", "c?", "d"]),
        ("one two, three four five, six", ["one two,", "three four five,", "six"]),
        ("aa bb cc dd ee ff gg hh", ["aa bb cc dd ee", "ff gg hh"]),
        ("你好。" + "界" * 20, ["你好。", "界" * 10, "界" * 10]),
        ("x" * 12 + " {AA BB}", ["x" * 12, "{AA BB}"]),
    ],
)
def test_long_text_is_cut_at_sentences_then_clauses_then_words(text, parts):
    assert list(sentences(text, 16)) == parts


@pytest.mark.parametrize(
    "unit", ["word ", "a, ", "{ ", "{a ", "1 ", "1,", "[", "<a ", "'a ", "界\udc80"]
)
def test_a_long_text_without_a_full_stop_is_cut_up_whole(unit):
    """In quadratic time, some of these would take minutes."""
    cleaned = Symbols().clean(unit * (20_000 if "1" in unit else 100_000))
    parts = list(sentences(cleaned, 200))
    assert max(map(len, parts)) <= 200
    assert "".join(parts).replace(" ", "") == cleaned.replace(" ", "")


@pytest.mark.parametrize(
    ("lines", "phones"),
    [
        (["deux d 2", "eux 2", "oeuf 9 f", "ma m a 1"], ["d 2", "2", "9 f", "m a 1"]),
        (["deux 1.0 d 2", "eux 1 2", "oeuf 5e-01 9 f"], ["d 2", "2", "9 f"]),
        (["deux\t1\t0.2\t1.0\t1.3\td 2", "oeuf\t9 f", "y\t1 . 1"], ["d 2", "9 f", "1 1"]),
        (["deux 1 d 2", "eux 1 2"], ["d 2", "2"]),
    ],
)
def test_digits_are_phones_unless_they_are_a_column_of_probabilities(lines, phones, tmp_path):
    (tmp_path / "words").write_text("\n".join(lines))
    assert [" ".join(each) for _, each in pronouncing.entries(tmp_path / "words")] == phones
