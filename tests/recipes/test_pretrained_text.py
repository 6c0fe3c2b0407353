"""Transcripts in a tokenizer's style, and tokenizers that grow."""

import string

import pytest
import tokenizers
import transformers
from ctc_checkpoints import parakeet_processor
from tokenizers import decoders, pre_tokenizers

from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.words import Word, text_of
from halfstep.recipes.pretrained.subwords import Subwords
from halfstep.recipes.pretrained.text_style import TextStyle

SPACE = "\u2581"
SENTENCE = "Well, [noise] it\u2019s \u201cBob\u201d; OK?"


def unigram(characters, added=()):
    pieces = [(piece, -1.0) for piece in ["<unk>", SPACE, *characters]]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_tokens(list(added))
    return transformers.TokenizersBackend(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>"
    )


def subwords_of(tokenizer):
    return Subwords(tokenizer, classes=len(tokenizer), blank=tokenizer.pad_token_id)


def read_back(units, text):
    return text_of(units.words((number, Word("")) for number in units.encode(text)))


@pytest.mark.parametrize(
    ("characters", "written"),
    [
        (string.ascii_lowercase + "'", "well it's bob ok"),
        (string.ascii_uppercase + "'", "WELL IT'S BOB OK"),
        (string.ascii_lowercase + "',.?", "well, it's bob ok?"),
        (string.ascii_letters + "'", "Well it's Bob OK"),
        (string.ascii_letters + string.punctuation, 'Well, it\'s "Bob"; OK?'),
    ],
)
def test_a_text_keeps_the_case_and_the_marks_that_the_tokenizer_has(characters, written):
    style = TextStyle.of(unigram(characters))
    assert style(SENTENCE, Normaliser()) == written
    assert style(SENTENCE, Normaliser(is_on=False)) == SENTENCE
    assert style("[noise] ...", Normaliser()) == ""


@pytest.mark.parametrize("model", ["BPE", "Unigram"])
def test_a_tokenizer_grows_without_moving_a_token_or_splitting_a_word(model, tmp_path):
    tokenizer = parakeet_processor().tokenizer if model == "BPE" else unigram("aefnrt")
    old = subwords_of(tokenizer)
    text = "tréë éfa 日本"
    assert old.missing([text]) == ["é", "ë", "日", "本"]

    new = old.extended([text])

    assert new.classes == old.classes + 4
    assert new.class_texts[: old.classes] == old.class_texts
    assert new.encode("fat tree") == old.encode("fat tree")
    assert read_back(new, text) == text
    new.tokenizer.save_pretrained(tmp_path)
    loaded = type(tokenizer).from_pretrained(tmp_path)
    assert loaded.encode(text, add_special_tokens=False) == new.encode(text)
    assert loaded.pad_token_id == old.blank


def test_added_tokens_neither_eat_spaces_nor_come_from_a_transcript():
    units = subwords_of(unigram("<>adp12", added=["1", "2"]))
    assert read_back(units, "a 12 1a <pad>") == "a 12 1a <pad>"


def test_a_character_of_several_bytes_is_written_whole():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: number for number, byte in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    units = subwords_of(transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<pad>"))
    assert units.missing(["größe"]) == []
    assert read_back(units, "die größe") == "die größe"
