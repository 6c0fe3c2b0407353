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
DAY_RULES = {
    "da": "ordinal-common",
    "de": "ordinal-r",
    "fi": "ordinal",
    "nb": "ordinal-masculine",
    "ru": "ordinal-neuter",
    "sv": "ordinal-reale",
}
"""The languages that count the days of a month with ordinals, as far as ICU has those."""
