"""A program that asks espeak-ng's library for the phonemes of texts, clause by clause.

The ``espeak-ng`` command does not say where in a text a clause ends. The library has global state
and can crash on odd text, so it gets a process of its own, which imports nothing of halfstep.

Arguments: the library and a voice. Each line of input is a text in JSON. Each line of output is a
list of ``[phonemes, what was read for them]``. It reads one character past a clause's end.
"""

import ctypes
import json
import re
import sys

NO_LIBRARY = 3
NO_VOICE = 4

_WITHOUT_AUDIO = 2
_UTF_8 = 1
_IPA = 2
_NAMES = 0
_SEPARATOR = "\t"
_SEPARATED = ord(_SEPARATOR) << 8
_PHONEME_ENDS = re.compile(f"([ {_SEPARATOR}])")
_PIPERS_VERSION = (1, 52)


def _clauses(library: ctypes.CDLL, text: str, mode: int) -> list[tuple[str, str]]:
    encoded = text.replace("\0", " ").encode(errors="replace")
    buffer = ctypes.create_string_buffer(encoded)
    cursor = ctypes.c_void_p(ctypes.addressof(buffer))
    clauses = []
    start = 0
    while cursor.value:
        phonemes = library.espeak_TextToPhonemes(ctypes.byref(cursor), _UTF_8, mode) or b""
        end = cursor.value - ctypes.addressof(buffer) if cursor.value else len(encoded)
        read = encoded[start:end]
        clauses.append((phonemes.decode(errors="replace"), read.decode(errors="replace")))
        start = end
    return clauses


def _updated_clauses(library: ctypes.CDLL, text: str, voice: str) -> list[tuple[str, str]]:
    """Have an older espeak-ng spell as Piper's does, where they differ in a fifth of sentences.

    It has no IPA for the glide between two vowels, and another vowel in the American "more".
    """
    named = _clauses(library, text, _NAMES | _SEPARATED)
    in_ipa = _clauses(library, text, _IPA | _SEPARATED)
    clauses = []
    for (names, _), (ipa, read) in zip(named, in_ipa, strict=True):
        phonemes = _PHONEME_ENDS.split(ipa)
        own_names = _PHONEME_ENDS.split(names)
        if len(own_names) == len(phonemes):
            for place, name in enumerate(own_names):
                if name == ";" and not phonemes[place]:
                    phonemes[place] = "\N{MODIFIER LETTER SMALL J}"
                elif name.endswith("o@") and voice.lower() == "en-us":
                    phonemes[place] = phonemes[place].replace("o", "\N{LATIN SMALL LETTER OPEN O}")
        clauses.append(("".join(phonemes).replace(_SEPARATOR, ""), read))
    return clauses


def _main(library_name: str, voice: str) -> int:
    try:
        library = ctypes.CDLL(library_name)
        library.espeak_TextToPhonemes.restype = ctypes.c_char_p
        library.espeak_Info.restype = ctypes.c_char_p
    except (OSError, AttributeError):
        return NO_LIBRARY
    if library.espeak_Initialize(_WITHOUT_AUDIO, 0, None, 0) < 0:
        return NO_LIBRARY
    if library.espeak_SetVoiceByName(voice.encode(errors="replace")):
        return NO_VOICE
    version = tuple(map(int, re.findall(rb"\d+", library.espeak_Info(None))))
    for text in map(json.loads, sys.stdin):
        if version < _PIPERS_VERSION:
            clauses = _updated_clauses(library, text, voice)
        else:
            clauses = _clauses(library, text, _IPA)
        print(json.dumps(clauses), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
