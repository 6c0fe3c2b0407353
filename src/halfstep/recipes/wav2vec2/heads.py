"""Reading the vocabulary of a checkpoint's trained CTC head, or saying why that cannot be done."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfTokenizer
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.store import description
from halfstep.recipes.wav2vec2.vocabulary import PHONEME_TOKENIZER, Units, Vocabulary
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_FILE = "vocab.json"
_NEW_HEAD_ADVICE = "To train another head in its place, give --new-head."
_SUBWORD_MARK = re.compile(r"^[▁Ġ].|^##\w|\w@@$")
_PHONE_SHARE = 0.05
"""In an alphabet, fewer classes than this hold a letter that is no class itself."""
_MAX_UNNAMED_CLASSES = 2
"""A tokenizer adds <s> and </s>, which scripts count into the head and ``vocab.json`` lacks."""
_MAX_UNKNOWN_PHONE_SHARE = 0.1
_UNITS_SHOWN = 8
_CHARACTERS_SHOWN = 60


def read_vocabulary(
    origin: Origin, config: HfConfig, language: str | None = None
) -> Vocabulary | None:
    """Read a model's vocabulary, or give ``None`` if none is found. A misfit is refused.

    ``language`` is one of MMS's, in place of its default.
    """

    def load(place: str) -> Vocabulary | None:
        if not hf_checkpoints.has_file(place, _FILE):
            return None
        tokenizer = _load_tokenizer(place, language)
        _require_fit(tokenizer, config, place, origin.name)
        return _vocabulary_of(tokenizer, config)

    vocabulary = hf_checkpoints.find_part(origin.name, _FILE, load)
    if vocabulary is None:
        return None
    if origin.run:
        units = description.read(origin.run, lambda stored: stored.get("units", "characters"))
        return replace(vocabulary, units=units)
    return replace(vocabulary, units=_units_of(vocabulary, origin.name))


def missing_vocabulary_error(name: str) -> UsageError:
    """Make the error for a trained head of which nothing says what its classes write."""
    return UsageError(
        f"{name} has a trained CTC head, but its {_FILE} is missing. Copy the one that it was "
        f"trained with into that folder, with any tokenizer_config.json, or else its "
        f"tokenizer.json. {_NEW_HEAD_ADVICE}"
    )


def say_growth(new_tokens: Sequence[str], is_trained: bool, has_phones: bool = False) -> None:
    """Name the classes that a trained head gains, or that a new one has."""
    shown = " ".join(new_tokens[:_CHARACTERS_SHOWN])
    if len(new_tokens) > _CHARACTERS_SHOWN:
        shown += " ..."
    if is_trained:
        unit = "phone" if has_phones else "character"
        say(f"The head grows by {len(new_tokens)} {unit}(s) that the checkpoint lacks: {shown}")
    else:
        say(f"The model gets a new CTC head, for: {shown}")


def require_phones(vocabulary: Vocabulary, texts: Sequence[str]) -> None:
    """Refuse normalised texts for a head of phones, if they are words or other phones."""
    phones = [phone for text in texts for phone in text.split()]
    unknown = [phone for phone in phones if vocabulary.missing([phone])]
    if len(unknown) <= _MAX_UNKNOWN_PHONE_SHARE * len(phones):
        return
    classes = " ".join(vocabulary.written_tokens[:_UNITS_SHOWN])
    examples = " ".join(list(dict.fromkeys(unknown))[:_UNITS_SHOWN])
    raise UsageError(
        f"The checkpoint's head has phones for classes ({classes} ...), and "
        f"{len(unknown) / len(phones):.0%} of what the transcripts hold is none of them "
        f"({examples}). Write them in its phones, with spaces between. {_NEW_HEAD_ADVICE}"
    )


def _load_tokenizer(place: str, language: str | None) -> HfTokenizer:
    transformers = hugging_face.import_transformers()
    if language:
        return transformers.Wav2Vec2CTCTokenizer.from_pretrained(place, target_lang=language)
    settings = transformers.models.auto.tokenization_auto.get_tokenizer_config(place)
    entries = json.loads(Path(transformers.utils.cached_file(place, _FILE)).read_bytes())
    is_nested = any(isinstance(entry, dict) for entry in entries.values())
    if is_nested and not settings.get("target_lang"):
        raise UsageError(
            f"The {_FILE} of {place} has a vocabulary for each language. Name the head's as "
            f"target_lang in its tokenizer_config.json. {_NEW_HEAD_ADVICE}"
        )
    if settings.get("tokenizer_class") == PHONEME_TOKENIZER:
        return getattr(transformers, PHONEME_TOKENIZER).from_pretrained(place, do_phonemize=False)
    return transformers.Wav2Vec2CTCTokenizer.from_pretrained(place)


def _require_fit(tokenizer: HfTokenizer, config: HfConfig, place: str, name: str) -> None:
    """Refuse a vocabulary that cannot be the head's. One from another folder must fit closely."""
    numbers = [
        number
        for token, number in tokenizer.encoder.items()
        if token not in tokenizer.all_special_tokens
    ]
    unnamed_classes = config.vocab_size - len(tokenizer.encoder)
    is_too_small = place != name and unnamed_classes > _MAX_UNNAMED_CLASSES
    if max(numbers) >= config.vocab_size or is_too_small:
        raise UsageError(
            f"The CTC head of {name} has {config.vocab_size} classes, but the {_FILE} of {place} "
            f"has {len(tokenizer.encoder)} tokens. Put the one that it was trained with into "
            f"{name}. {_NEW_HEAD_ADVICE}"
        )


def _vocabulary_of(tokenizer: HfTokenizer, config: HfConfig) -> Vocabulary:
    by_class = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = tuple(by_class.get(number, f"<unused{number}>") for number in range(config.vocab_size))

    # A bare vocab.json may call the blank [PAD], while the tokenizer assumes <pad>.
    blank = tokenizer.encoder.get(tokenizer.pad_token, config.pad_token_id)
    if blank is None or blank >= len(tokens):
        raise ValueError("neither its vocabulary nor its config says which class is the blank")

    space = " " if " " in tokens else str(tokenizer.word_delimiter_token or "|")
    return Vocabulary(
        tokens,
        blank=blank,
        space=space,
        writes_lower_case=getattr(tokenizer, "do_lower_case", False),
        units="phones" if type(tokenizer).__name__ == PHONEME_TOKENIZER else "characters",
    )


def _units_of(vocabulary: Vocabulary, name: str) -> Units:
    """Tell from its tokens what a checkpoint's classes are."""
    tokens = vocabulary.written_tokens
    long_tokens = [token for token in tokens if len(token) > 1]
    if any(_SUBWORD_MARK.search(token) for token in long_tokens):
        raise UsageError(
            f"The classes of {name} are subwords ({' '.join(long_tokens[:_UNITS_SHOWN])} ...), and "
            f"halfstep takes characters or phones. {_NEW_HEAD_ADVICE}"
        )
    if vocabulary.units == "phones":
        return "phones"
    unspellable = [token for token in long_tokens if not set(token) <= set(tokens)]
    is_alphabet = len(unspellable) < _PHONE_SHARE * len(tokens)
    has_spaces = vocabulary.space in vocabulary.tokens
    is_latin = "".join(tokens).isascii()
    if long_tokens and is_latin and not has_spaces:  # Latin text would need a class between words
        return "phones"
    # IPA is written as words. ARPAbet cannot be: "sh" would be one phone or two.
    is_ipa_with_spaces = has_spaces and not is_latin
    if is_alphabet or is_ipa_with_spaces:
        return "digraphs" if long_tokens else "characters"
    return "phones"
