"""Telling from a split's name whether it is for training, development or testing."""

_STEMS = {
    "test": ("test", "eval"),
    "dev": ("dev", "val"),
    "train": ("train",),
}
_ENDINGS = ("", "s", "ing", "id", "idation", "uation", "el", "elopment", "set")
_KIND_OF_WORD = {
    stem + ending: kind for kind, stems in _STEMS.items() for stem in stems for ending in _ENDINGS
}


def split_kind(name: str | None) -> str | None:
    """Return ``train``, ``dev`` or ``test`` for a name such as ``an4_test`` or ``validation``.

    The last word that names a kind counts. A name without such a word gives ``None``.
    """
    if not name:
        return None
    letters = "".join(character if character.isalpha() else " " for character in name.lower())
    for word in reversed(letters.split()):
        if word in _KIND_OF_WORD:
            return _KIND_OF_WORD[word]
    return None
