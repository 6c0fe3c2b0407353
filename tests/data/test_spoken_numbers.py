"""Numbers, money, dates and times as they are said."""

# ruff: noqa: RUF001

import datetime
import os
import random
import re
import subprocess
import sys

import pytest

from halfstep import UsageError
from halfstep.data.text import languages
from halfstep.data.text.spoken import has_digits, spell_numbers
from halfstep.data.text.spoken.cldr import NumberWords, number_words

SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
VALUES = {word: value for value, word in enumerate(SMALL.split())}
VALUES |= {word: 10 * value for value, word in enumerate(TENS.split(), 2)}
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


def said(text, language="en"):
    return spell_numbers(text, language).text


def value_of(words):
    total = 0
    group = 0
    for word in re.findall("[a-z]+", words):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total += group * SCALES[word]
            group = 0
        else:
            group += VALUES[word]
    return total + group


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("$1.5 million", "one point five million dollars"),
        ("£5m or $2.5bn", "five million pounds or two point five billion dollars"),
        ("$5-10 million", "five to ten million dollars"),
        (
            "a $1.5-million,  $2\u00a0bn  deal",
            "a one point five million dollars, two billion dollars deal",
        ),
        ("2 $5 bills, BAUD 96, -1/2", "two five dollars bills, BAUD ninety-six, minus one half"),
        ("$1,250", "one thousand two hundred fifty dollars"),
        ("-$3.20, $0.005", "minus three dollars, twenty cents, zero point zero zero five dollars"),
        ("₹1,00,000", "one hundred thousand Indian rupees"),
        ("0.05, .5 and 2.0", "zero point zero five, zero point five and two point zero"),
        ("-5 degrees, −7°C", "minus five degrees, minus seven degrees Celsius"),
        ("COVID-19, MP3, 007", "COVID-nineteen, MP three, zero zero seven"),
        ("10:05, 12:00, 7.30 pm", "ten oh five, twelve o'clock, seven thirty p m"),
        ("1/2 cup, 2¾, 10²", "one half cup, two and three quarters, ten squared"),
        (
            "3-5 kg, 5 ft, 99.9%",
            "three to five kilograms, five feet, ninety-nine point nine percent",
        ),
        ("2024-03-05", "March fifth, twenty twenty-four"),
        ("25/12/2005", "December twenty-fifth, two thousand five"),
        ("the 3rd of May 1905", "the third of May nineteen oh five"),
        ("the 1960s, 1914-1918", "the nineteen sixties, nineteen fourteen to nineteen eighteen"),
        ("$5 hundred thousand", "five hundred thousand dollars"),
        ("$1.5 mln, $1.2T", "one point five million dollars, one point two trillion dollars"),
        ("₹2 crores", "twenty million Indian rupees"),
        ("₹5 lakh crore", "five lakh crore Indian rupees"),
        ("$5 K-Mart", "five dollars K-Mart"),
        ("$900k-$1m", "nine hundred thousand dollars to one million dollars"),
        ("5°-10°, -10--5", "five degrees to ten degrees, minus ten to minus five"),
        ("5:30-6, 9-5pm", "five thirty to six, nine to five p m"),
        ("20 5, ‑5, 2/3rds", "twenty, five, minus five, two thirds"),
        ("₹1.5-2.5 lakh", "one point five to two point five lakh Indian rupees"),
        ("0.0000001%", "zero point zero zero zero zero zero zero one percent"),
        ("500-1000", "five hundred to one thousand"),
        ("in May 15% or May 5 million", "in May fifteen percent or May five million"),
        ("1-1/2, -05, 1_000", "one and one half, minus zero five, one thousand"),
        ("1e-5, 10⁶", "one times ten to the power of minus five, ten to the power of six"),
        (
            "5 - 3 = 2, ~5, 5'11\"",
            "five minus three equals two, about five, five feet eleven inches",
        ),
        ("(555) 123-4567", "five five five, one two three, four five six seven"),
        ("+44 20 7946 0958", "plus four four, two zero, seven nine four six, zero nine five eight"),
        ("in 1250, 1250 men", "in twelve fifty, one thousand two hundred fifty men"),
    ],
)
def test_english(written, spoken):
    assert spell_numbers(written, "en") == (spoken, [])


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        ("de", "am 3. Mai 1999", "am dritten Mai neunzehnhundertneunundneunzig"),
        ("de", "1,5 Mio. € um 1.05 Uhr", "eine Million fünfhunderttausend Euro um ein Uhr fünf"),
        ("de", "1.250 und 0.05", "eintausendzweihundertfünfzig und null Komma null fünf"),
        (
            "fr",
            "1 250 € le 1er à 10h05",
            "mille deux cent cinquante euros le premier à dix heures cinq",
        ),
        ("de", "5 € 10 Leute, 2 Mio €", "fünf Euro zehn Leute, zwei Millionen Euro"),
        ("fr", "5€50", "cinq virgule cinq euros"),
        ("es-MX", "$1,250", "mil doscientos cincuenta pesos mexicanos"),
        ("pl", "0,05 i 2 zł", "zero przecinek zero pięć i dwa złote polskie"),
        ("ru", "21 ₽ и -5%", "двадцать один российский рубль и минус пять процентов"),
        ("ru", "-2,25", "минус две целых двадцать пять сотых"),
        ("sw", "watoto 3, 5%", "watoto tatu, asilimia tano"),
        ("tr", "%5", "yüzde beş"),
        ("fa", "۱۲", "دوازده"),
        ("zh-CN", "温度-5度，¥5万，0.05%", "温度负五度，五万人民币，百分之零点零五"),
        ("ja", "10:05に0.5", "十時五分に零点五"),
        ("de", "5 €-10 €, 5,- €, 3-5", "fünf Euro bis zehn Euro, fünf Euro, drei bis fünf"),
        ("de", "1,5-2,5 Millionen €", "eins Komma fünf bis zwei Komma fünf Millionen Euro"),
        ("zh", "1000年前，-5%", "一千年前，负百分之五"),
        ("de", "-0,1234567", "minus null Komma eins zwei drei vier fünf sechs sieben"),
        ("pl", "2,0000001", "dwa przecinek zero zero zero zero zero zero jeden"),
        ("cs", "5. 3. 2020", "pět března dvě tisíce dvacet"),
        ("es", "2 billones €", "dos billones euros"),
        ("ru", "5-й в 2020 году", "пятый в две тысячи двадцатом году"),
        ("ru", "$5 миллионами", "пять миллионов долларов США"),
        ("sw", "$2 million", "dola za Marekani milioni mbili"),
        ("tr", "₺5", "beş Türk lirası"),
        ("ja", "¥1億2000万、5円-10円、3〜5人", "一億二千万円、五円から十円、三から五人"),
        ("zh", "$3百万，3月5日-3月8日，1/3", "三百万美元，三月五日到三月八日，三分之一"),
        ("zh", "ni3 hao3 #1 lu:4", "ni3 hao3 #1 lu:4"),
        ("yue", "m4 goi1", "m4 goi1"),
        ("ko", "$5만, 5%는", "오만 미국 달러, 오 퍼센트는"),
        ("en-GB", "25/12/2020", "the twenty-fifth of December twenty twenty"),
    ],
)
def test_other_languages(language, written, spoken):
    assert spell_numbers(written, language) == (spoken, [])


@pytest.mark.parametrize(
    ("language", "written", "doubt"),
    [
        ("en", "03/04/2020", "03/04/2020 is read as March 4, 2020"),
        ("en-GB", "03/04/2020", "03/04/2020 is read as 3 April 2020"),
        ("en", "20-5", "20-5 is read as separate numbers"),
        ("en", "1.2.3", "1.2.3 is read as separate numbers"),
        ("de", "1/3", "1/3 is read as separate numbers"),
        ("de", "$1,250", "the comma of 1,250 is read as a decimal comma"),
        ("fr", "3.141", "the point of 3.141 is read as one between thousands"),
        ("de", "am 3.5. um", "3.5 is read as a decimal, and not as a date or a time"),
        ("tr", "12.30", "12.30 is read as a decimal, and not as a date or a time"),
        ("en", "2024-03", "2024-03 is read as separate numbers"),
        ("en", "$1.5 or $2 billion", "in $1.5 or $2, the scale word counts for both amounts"),
        ("fa", "۳/۵", "3/5 is read as separate numbers"),
        ("en", "555-1234", "555-1234 is read as a telephone number"),
        ("en", "5551234567", "5551234567 is read as an amount, and not digit by digit"),
        ("en", "$20 grand prize", "$20 grand is read as twenty thousand dollars"),
        ("tr", "$5B", "$5B is read as beş bin ABD doları"),
    ],
)
def test_a_guess_is_named(language, written, doubt):
    assert spell_numbers(written, language).doubts == [doubt]


def test_an_english_amount_can_be_heard_back():
    rng = random.Random(0)
    for _ in range(300):
        dollars = rng.randrange(2, 10 ** rng.randint(1, 14))
        cents = rng.randrange(2, 100)
        written = f"${dollars:{rng.choice([',', ''])}}.{cents:02}"
        whole, hundredths = re.fullmatch("(.*) dollars, (.*) cents", said(written)).groups()
        assert (value_of(whole), value_of(hundredths)) == (dollars, cents)


@pytest.mark.parametrize("language", languages.NAMES)
def test_no_two_amounts_sound_alike_and_none_is_english(language):
    rng = random.Random(0)
    numbers = {rng.randrange(10 ** rng.randint(1, 9)) for _ in range(20)}
    numbers |= {first * 10**power for first in (1, 2, 3) for power in range(7)}
    written = [*map(str, numbers), "0.05", "0.5", "1.5", "1.05", "-5", "-0.05", "21.000001"]
    spoken = [said(numeral, language) for numeral in written]
    assert len(set(spoken)) == len(written)
    assert not has_digits("".join(spoken))
    assert language == "en" or not re.search(r"\b(one|two|five|hundred|point)\b", " ".join(spoken))


@pytest.mark.parametrize("language", languages.NAMES)
def test_decimals_sound_the_same_after_any_whole_number(language):
    rng = random.Random(0)
    point = number_words(language).decimal_separator
    for _ in range(20):
        decimals = rng.randrange(1, 10 ** rng.randint(1, 5)) * 10 + 7
        spoken = said(f"{rng.randrange(10**3, 10**9)}{point}{decimals}", language)
        after_one = said(f"1{point}{decimals}", language)
        assert spoken.endswith(after_one[len(after_one) // 2 :])
        assert not has_digits(spoken)


@pytest.mark.parametrize("language", languages.NAMES)
def test_a_minus_is_always_heard_and_a_range_has_none(language):
    for form in ["{} €", "${}", "{}%", "{}°C", "{} km", "{}万"]:
        for count in (1, 2):
            assert said("-" + form.format(count), language) != said(form.format(count), language)
        both = said(f"{form.format(3)}-{form.format(7)}", language)
        assert said("-" + form.format(7), language) not in both


@pytest.mark.parametrize("language", sorted({*languages.NAMES} - {"en", "ja", "ko", "yue", "zh"}))
def test_money_sounds_the_same_with_a_scale_word_as_with_zeros(language):
    scales = {"million": 10**6} | number_words(language).scales
    for word, scale in scales.items():
        if scale <= 10**9:
            assert said(f"€7 {word}", language) == said(f"€{7 * scale}", language)


@pytest.mark.parametrize("language", ["en", "de", "pl", "ru", "tr", "zh", "ko", "th", "ar"])
def test_any_mix_of_digits_and_signs_becomes_words(language):
    rng = random.Random(0)
    pieces = [*"0011259.,:/- $€%°½²٣", "00", "2024", "999999", " million", "m", "th", " May ", "pm"]
    pieces += [*"+~=^()万e", "k", "⁶"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        assert not has_digits(said(text, language)), text


@pytest.mark.parametrize("language", ["en-GB", "de", "fr", "sw", "ja"])
def test_a_date_sounds_the_same_however_it_is_written(language):
    rng = random.Random(0)
    for _ in range(30):
        date = datetime.date(1600, 1, 1) + datetime.timedelta(rng.randrange(180_000))
        forms = [date.isoformat(), f"{date:%d.%m.%Y}", f"{date.day}/{date.month}/{date.year}"]
        assert len({said(form, language) for form in forms}) == 1


def test_the_system_has_no_say_in_the_language_or_the_date():
    code = (
        "from halfstep.data.text.spoken import spell_numbers as say;"
        "print(*(say('2020-01-01', language).text for language in ('en', 'yo')))"
    )
    env = os.environ | {"LC_ALL": "de_DE.UTF-8", "TZ": "Pacific/Kiritimati"}
    output = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    assert output.stdout.decode().strip() == "January first, twenty twenty 2020-01-01"


def test_without_icu_a_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "icu4py.messageformat", None)
    with pytest.raises(UsageError, match="install icu4py"):
        NumberWords("en").spell(5)


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        ("en", "$5 million dollars", "five million dollars"),
        (
            "en",
            "a $5 dollar bill, -£2.5m pounds",
            "a five dollar bill, minus two million five hundred thousand pounds",
        ),
        (
            "en",
            "$1999 Hong Kong dollars",
            "one thousand nine hundred ninety-nine Hong Kong dollars",
        ),
        ("en", "$5-10 million dollars", "five to ten million dollars"),
        (
            "en",
            "£5 British stamps, $5 in euros",
            "five pounds British stamps, five dollars in euros",
        ),
        ("es", "$5 millones de dólares", "cinco millones de dólares"),
        ("de", "€ 2 Mio. Euro", "zwei Millionen Euro"),
        ("ja", "¥5万円", "五万円"),
    ],
)
def test_a_currency_in_both_a_sign_and_a_word_is_said_once(language, written, spoken):
    assert said(written, language) == spoken
