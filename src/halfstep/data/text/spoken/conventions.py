"""How amounts, times and ordinals are written and said, as far as ICU does not tell."""

CURRENCIES = {
    "$": "USD",
    "US$": "USD",
    "A$": "AUD",
    "AU$": "AUD",
    "C$": "CAD",
    "CA$": "CAD",
    "HK$": "HKD",
    "MX$": "MXN",
    "NT$": "TWD",
    "NZ$": "NZD",
    "R$": "BRL",
    "€": "EUR",
    "£": "GBP",
    "¥": "JPY",
    "₹": "INR",
    "₽": "RUB",
    "₺": "TRY",
    "₩": "KRW",
    "₴": "UAH",
    "₪": "ILS",
    "₫": "VND",
    "฿": "THB",
    "₦": "NGN",
    "₱": "PHP",
    "zł": "PLN",
    "Kč": "CZK",
    **{code: code for code in ("USD", "EUR", "GBP", "JPY", "CNY", "INR", "CHF", "CAD", "AUD")},
}
LOCAL_CURRENCIES = {
    "zh": {"¥": "CNY"},
    "yue": {"¥": "CNY", "$": "HKD"},
    "AR": {"$": "ARS"},
    "CL": {"$": "CLP"},
    "CO": {"$": "COP"},
    "MX": {"$": "MXN"},
    "TW": {"$": "TWD"},
}
"""What a sign means in a language or a region, where that is another currency."""

SCALES = {
    **dict.fromkeys(["thousand", "k"], 10**3),
    **dict.fromkeys(["million", "mln", "mn", "m"], 10**6),
    **dict.fromkeys(["billion", "bln", "bn", "b"], 10**9),
    "trillion": 10**12,
}
"""English's, which texts in any language quote. ICU gives each language's own, and those win."""
LOCAL_SCALES = {
    "en": {
        "hundred": 100,
        "grand": 10**3,
        **dict.fromkeys(["lakh", "lakhs", "lac", "lacs"], 10**5),
        **dict.fromkeys(["mil", "mm"], 10**6),
        **dict.fromkeys(["crore", "cr"], 10**7),
        "bil": 10**9,
        **dict.fromkeys(["trn", "tn"], 10**12),
    },
    "fr": {"mds": 10**9},
    "hi": {"सौ": 100, "हजार": 10**3},
    "vi": {"ngàn": 10**3, "tỉ": 10**9},
}
MYRIADS = "十百千万萬亿億兆백천만억조"
"""Chinese, Japanese and Korean write these among digits, as in 1億2000万."""

RANGES = {
    **dict.fromkeys(["es", "it", "pt"], " a "),
    **dict.fromkeys(["da", "nb"], " til "),
    **dict.fromkeys(["af", "nl"], " tot "),
    **dict.fromkeys(["yue", "zh"], "到"),
    "de": " bis ",
    "en": " to ",
    "fr": " à ",
    "hi": " से ",
    "id": " sampai ",
    "ja": "から",
    "ko": "에서 ",
    "sv": " till ",
    "sw": " hadi ",
    "th": "ถึง",
    "tr": " ila ",
    "vi": " đến ",
}
"""What is said for the dash of 5-10. Other languages get a pause."""
FRACTIONS = {
    **dict.fromkeys(["yue", "zh"], "{denominator}分之{numerator}"),
    "ja": "{denominator}分の{numerator}",
    "ko": "{denominator}분의 {numerator}",
}

UNITS = {
    "%": "percent",
    "\u066a": "percent",
    "‰": "permille",
    "°C": "celsius",
    "°F": "fahrenheit",
    "°": "degree",
    "km/h": "kilometer-per-hour",
    "km": "kilometer",
    "cm": "centimeter",
    "mm": "millimeter",
    "kg": "kilogram",
    "mg": "milligram",
    "ml": "milliliter",
    "mph": "mile-per-hour",
    "ft": "foot",
    "lb": "pound",
    "lbs": "pound",
}
PERCENT = {
    "ar": "{} بالمئة",
    "ko": "{} 퍼센트",
    "vi": "{} phần trăm",
    "yue": "百分之{}",
    "zh": "百分之{}",
}
"""For the languages in which ICU keeps the sign."""

TIMES = {
    "de": ("{hour} Uhr", "{hour} Uhr {minute}"),
    "es": ("{hour} en punto", "{hour} y {minute}"),
    "fr": ("{hour} heures", "{hour} heures {minute}"),
    "it": ("{hour}", "{hour} e {minute}"),
    "ja": ("{hour}時", "{hour}時{minute}分"),
    "ko": ("{hour}시", "{hour}시 {minute}분"),
    "nl": ("{hour} uur", "{hour} uur {minute}"),
    "pt": ("{hour} horas", "{hour} e {minute}"),
    "yue": ("{hour}點", "{hour}點{minute}分"),
    "zh": ("{hour}点", "{hour}点{minute}分"),
}
"""On the hour, and at other times. Other languages say the digits: "ten zero five"."""
HOUR_RULES = {
    "de": "cardinal-masculine",
    "ko": "cardinal-native-attributive",
    **dict.fromkeys(["es", "fr", "it", "pt"], "cardinal-feminine"),
}

ORDINAL_ENDINGS = {
    "en": dict.fromkeys(["st", "nd", "rd", "th"], "ordinal"),
    "fr": {
        **dict.fromkeys(["er", "e", "ème"], "ordinal-masculine"),
        **dict.fromkeys(["re", "ère"], "ordinal-feminine"),
    },
    "nl": dict.fromkeys(["e", "de", "ste"], "ordinal"),
    "ru": {
        "-й": "ordinal-masculine",
        "-я": "ordinal-feminine",
        "-ю": "ordinal-feminine-accusative",
        "-го": "ordinal-masculine-genitive",  # noqa: RUF001
        "-му": "ordinal-masculine-dative",
        "-м": "ordinal-masculine-prepositional",
    },
    **{
        language: {
            **dict.fromkeys(["º", ".º"], "ordinal-masculine"),
            **dict.fromkeys(["ª", ".ª"], "ordinal-feminine"),
        }
        for language in ("es", "it", "pt")
    },
}
ORDINALS_AFTER = {
    "de": {
        **dict.fromkeys(["der", "die", "das"], "ordinal"),
        **dict.fromkeys(["dem", "den", "des", "am", "im", "vom", "zum", "zur"], "ordinal-n"),
    },
}
"""The words after which a number's full stop makes it an ordinal, and does not end a sentence."""
YEARS_BEFORE = {
    **{language: {"年": "numbering-year"} for language in ("yue", "zh")},
    "ru": {" году": "ordinal-masculine-prepositional", " года": "ordinal-masculine-genitive"},
}
"""The words before which four digits are a year."""
SPACED_DATES = ("cs", "de", "hr", "hu", "ko", "sk", "sr")
"""These languages may write a date as 5. 3. 2020."""
DAY_RULES = {
    "da": "ordinal-common",
    "de": "ordinal-r",
    "fi": "ordinal",
    "nb": "ordinal-masculine",
    "ru": "ordinal-neuter",
    "sv": "ordinal-reale",
}
"""The languages that count the days of a month with ordinals, as far as ICU has those."""
