"""English as it is read aloud: in ASCII, with its abbreviations spelled out."""

import re
import unicodedata

_ABBREVIATIONS = {
    "mrs": "misess",
    "mr": "mister",
    "dr": "doctor",
    "st": "saint",
    "co": "company",
    "jr": "junior",
    "maj": "major",
    "gen": "general",
    "drs": "doctors",
    "rev": "reverend",
    "lt": "lieutenant",
    "hon": "honorable",
    "sgt": "sergeant",
    "capt": "captain",
    "esq": "esquire",
    "ltd": "limited",
    "col": "colonel",
    "ft": "fort",
}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.")
_TO_ASCII = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("“”„«»", '"'),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **dict.fromkeys("đð", "d"),
        "—": "--",
        "ß": "ss",
        "æ": "ae",
        "œ": "oe",
        "ø": "o",
        "þ": "th",
        "ł": "l",
    }
)


def in_ascii(text: str) -> str:
    """Give a text in lower case and without accents."""
    text = unicodedata.normalize("NFKD", text).lower().translate(_TO_ASCII)
    return re.sub("[\u0300-\u036f]", "", text)  # the accents that NFKD split off


def spell_abbreviations(text: str) -> str:
    """Spell out "&" and titles such as "dr.", in a text in lower case."""
    return _ABBREVIATION.sub(lambda match: _ABBREVIATIONS[match[1]], text.replace("&", " and "))
