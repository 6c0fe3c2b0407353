"""Normalising transcripts: punctuation, tags, case and language."""

# ruff: noqa: RUF001

import random

import pytest

from halfstep import UsageError
from halfstep.data.text import languages, scripts, tags
from halfstep.data.text.normaliser import Normaliser, usual_case

WORDS = {
    "ca": ["col·legi", "l'aigua", "dóna-m'ho"],
    "de": ["größe", "baden-baden", "3,5"],
    "en": ["it's", "well-known", "3.5%", "10:05", "-5", "$1,250"],
    "fa": ["می\u200cروم", "کتاب"],
    "fi": ["eu:n", "vaa'an"],
    "he": ["ג׳ירפה", "ג׳ורג׳", "צה״ל", 'תנ"ך', "בית־ספר"],
    "hi": ["माता-पिता", "एक-एक", "नमस्ते"],
    "hy": ["մեկ֊երկու", "տուն"],
    "ml": ["വണ്\u200d-ടു"],
    "it": ["po'", "dell'acqua", "tè"],
    "tr": ["izmir'de", "ışık", "ılık", "iğne"],
    "uz": ["o‘n", "g‘oz", "tog‘", "maʼno"],
}
TAGS = ["[noise]", "[NOISE]", "<unk>", "<COMMA>", "!SIL", "++BREATH++", "{COUGH}", "[door slams]"]
TAGS += ["(Laughter)", "*coughs*", "%HESITATION", "[SPK/]", "<i>"]
TAGS += ["[ __ ]", "[soft music in the next room]", "(Rires)", "（笑）", "#noise#", "{\\an8}"]
AROUND = [
    ("", ""),
    ("", ","),
    ("", "."),
    ("«", "»"),
    ("(", ")?"),
    ("“", "!”"),
    ("", " |"),
    ("", " —"),
]


@pytest.mark.parametrize("language", WORDS)
@pytest.mark.parametrize("seed", range(5))
def test_words_survive_any_case_punctuation_and_tags(language, seed):
    rng = random.Random(seed)
    normaliser = Normaliser(language=language)
    words = rng.choices(WORDS[language], k=30)
    parts = []
    for word in words:
        in_capitals = rng.random() < 0.3 and "ß" not in word
        before, after = ("", "") if word.startswith("-") else rng.choice(AROUND)
        parts.append(before + (normaliser.upper(word) if in_capitals else word) + after)
        if rng.random() < 0.3:
            parts.append(rng.choice(TAGS))
    assert normaliser(rng.choice([" ", "  ", "\t", "\u00a0"]).join(parts)) == " ".join(words)


@pytest.mark.parametrize("language", [None, "en", "tr"])
def test_normalising_twice_changes_nothing_more(language):
    rng = random.Random(0)
    normaliser = Normaliser(language=language)
    for _ in range(2000):
        once = normaliser("".join(rng.choices("aIİ1 '‘’-.,·[]<>|学，ा", k=10)))
        assert normaliser(once) == once


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('  "Well," she said --\tno. ', "well she said no"),
        ("It\u2019s 'quoted' and ‘so.’", "it's quoted and so"),
        ("Cafe\u0301\u200b ﬁne ＡＢ１", "café fine ab1"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("Ինչպե՞ս ես", "ինչպես ես"),
        ("İzmir", "izmir"),
        ("我们，今天[笑]去。学校", "我们今天去学校"),
        ("[T]he cat, a < b and c > d", "the cat a b and c d"),
        ("[this is too long for a tag]", "this is too long for a tag"),
        ("... [noise] ♪", ""),
        ("[laughter-yes] <<mon ami>>", "yes mon ami"),
        ("卡尔·马克思说‘你好’吗-零下-5度", "卡尔马克思说你好吗零下-5度"),
        ("\u2f08民 น\u0e4d\u0e49\u0e32", "人民 น้ำ"),
        ("b/ 그래서 n/ and/ or", "그래서 and or"),
        ("သူ၏ စာ။ ၎င်း", "သူ၏ စာ ၎င်း"),
        (".5 (-5) $-3 ٥٪", ".5 -5 $-3 ٥٪"),
    ],
)
def test_normalising_keeps_only_the_marks_of_words_and_numbers(text, expected):
    assert Normaliser()(text) == expected


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("我们 今天 去 学校", "我们，今天去学校。"),
        ("今日は iPhone を 買った", "今日はiPhoneを、買った"),
        ("วันนี้ อากาศ ดี", "วันนี้อากาศดี"),
        ("oʻn", "O‘N"),
        ("un po' di", "un po di"),
    ],
)
def test_scoring_ignores_what_cannot_be_heard(one, other):
    assert Normaliser().for_scoring(one) == Normaliser().for_scoring(other)


def test_it_can_be_turned_off():
    assert Normaliser(is_on=False).for_scoring(" Sayf  ha*A [x] ") == "Sayf ha*A [x]"


def test_a_row_has_its_own_language_unless_the_flag_overrides_it():
    assert Normaliser(language="en").for_row("Turkish")("IŞIK") == "ışık"
    assert Normaliser(language="tr").for_row("en-US")("I") == "i"
    assert Normaliser(language="tr", overrides_rows=True).for_row("en")("I") == "ı"


def test_a_stored_normaliser_keeps_its_rules():
    normaliser = Normaliser(case="upper", language="tr", is_on=False)
    assert Normaliser.from_json(normaliser.to_json(), "upper") == normaliser
    assert Normaliser.from_json(None)("[Noise] col·legi İ <a>") == "noise col legi i\u0307 <a>"
    with pytest.raises(UsageError, match="Upgrade halfstep"):
        Normaliser.from_json({"version": 99})


def test_tags_are_counted():
    counts = tags.count(["[a] b [a]<unk>", "th[e] !SIL", "Stop!SILENCE"])
    assert tags.describe(counts) == "[a] (2), <unk> (1), !SIL (1)"


def test_case_follows_the_corpus():
    assert usual_case(["A B", "7"]) == "upper"
    assert usual_case(["A B", "Ab"]) == "lower"
    assert usual_case(["你好"]) == "lower"


@pytest.mark.parametrize(
    "name", ["zh", "ZH", "zh-CN", "zh_Hant", "zho", "chi", "cmn", "Chinese (Taiwan)"]
)
def test_a_language_has_many_names(name):
    assert languages.code(name) == "zh"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("The café was shut, and they went home with nothing at all to show for it.", "en"),
        ("Nina watoto 3 nyumbani.", None),
        ("Dit is in het water, of was het al weg?", None),
        ("IŞIK İZMİR", "tr"),
        ("Mən İsmayıllıya gedirəm", "az"),
        ("今日は学校に行きます", "ja"),
        ("我们去学校", "zh"),
        ("Привет, мир", None),
        ("12", None),
    ],
)
def test_a_language_is_guessed_only_on_evidence(text, language):
    assert languages.guess([text]) == language


def test_a_corpus_is_scored_by_characters_if_most_of_it_has_no_spaces():
    assert scripts.is_mostly_unspaced(["我们用machine learning来做"])
    assert not scripts.is_mostly_unspaced(["he said 你好 to all of us", "안녕 하세요"])
