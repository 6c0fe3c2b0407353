"""A program that asks espeak-ng's library for the phonemes of texts, clause by clause.

The ``espeak-ng`` command does not say where in a text a clause ends. The library has global state
and can crash on odd text, so it gets a process of its own, which imports nothing of halfstep.

Arguments: the library and a voice. Each line of input is a text in JSON. Each line of output is a
list of ``[phonemes, what was read for them]``. It reads one character past a clause's end.
"""

import ctypes
import json
import sys

NO_LIBRARY = 3
NO_VOICE = 4

_WITHOUT_AUDIO = 2
_UTF_8 = 1
_IPA = 2


def _clauses(library: ctypes.CDLL, text: str) -> list[tuple[str, str]]:
    encoded = text.replace("\0", " ").encode(errors="replace")
    buffer = ctypes.create_string_buffer(encoded)
    cursor = ctypes.c_void_p(ctypes.addressof(buffer))
    clauses = []
    start = 0
    while cursor.value:
        phonemes = library.espeak_TextToPhonemes(ctypes.byref(cursor), _UTF_8, _IPA) or b""
        end = cursor.value - ctypes.addressof(buffer) if cursor.value else len(encoded)
        read = encoded[start:end]
        clauses.append((phonemes.decode(errors="replace"), read.decode(errors="replace")))
        start = end
    return clauses


def _main(library_name: str, voice: str) -> int:
    try:
        library = ctypes.CDLL(library_name)
        library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    except (OSError, AttributeError):
        return NO_LIBRARY
    if library.espeak_Initialize(_WITHOUT_AUDIO, 0, None, 0) < 0:
        return NO_LIBRARY
    if library.espeak_SetVoiceByName(voice.encode(errors="replace")):
        return NO_VOICE
    for line in sys.stdin:
        print(json.dumps(_clauses(library, json.loads(line))), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
