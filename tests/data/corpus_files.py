"""Writing small corpora for the tests of layouts."""

import gzip
import json

import numpy as np
import soundfile


def write(folder, files):
    """Write each file below ``folder``, and return the folder.

    Bytes are written as they are, text in UTF-8 (gzipped if the name says so), and a number as
    audio: a rising ramp of that many seconds.
    """
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, str):
            encoded = content.encode()
            path.write_bytes(gzip.compress(encoded) if name.endswith(".gz") else encoded)
        else:
            soundfile.write(path, np.arange(int(8000 * content)) / 80_000, 8000)
    return folder


def json_lines(*objects):
    """Return the text of a manifest with one object on each line."""
    return "\n".join(map(json.dumps, objects))


def ids_paths_and_texts(corpus, folder):
    """List a corpus's utterances, with their audio's paths relative to ``folder``."""
    return [(u.id, u.audio.path.relative_to(folder).as_posix(), u.text) for u in corpus.utterances]
