"""Clone each voice of a corpus on its test texts, and have other people's models judge that.

A published speaker encoder says whose real recordings each clone lies closest to, and a pretrained
recogniser what it says. The sample of a voice is its first training recording.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from halfstep import Options
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.features.waveform import wav_bytes
from halfstep.decoding import scoring, words
from halfstep.recipes import speaking, using

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("synthesizer", type=Path)
parser.add_argument("corpus", type=Path)
parser.add_argument("judge", type=Path, help="an imported speaker encoder")
parser.add_argument("--vocoder", type=Path)
arguments = parser.parse_args()

judge = using.load(arguments.judge, Options(), ["speaker-encoder"])
listen = using.transcriber(using.RECOGNISER, Options(), None, timed=False)
recordings = defaultdict(list)
for utterance in Reader().training([arguments.corpus])[0].utterances:
    recordings[utterance.speaker].append(utterance.audio.path)
means = {k: np.mean([speaking.embed(judge, p) for p in v[1:11]], 0) for k, v in recordings.items()}

tests, right, pairs = Reader().split([arguments.corpus], "test", or_all=True).utterances, 0, []
with tempfile.TemporaryDirectory() as folder:
    for test in tests:
        given = test.text, arguments.vocoder, recordings[test.speaker][:1], Options()
        (clone := Path(folder, "clone.wav")).write_bytes(
            wav_bytes(*speaking.speak(arguments.synthesizer, *given))
        )
        embedding = speaking.embed(judge, clone)
        right += test.speaker == max(
            means, key=lambda k: embedding @ means[k] / np.linalg.norm(means[k])
        )
        pairs.append((test.text, words.text_of(listen(clone)[0].words).lower()))
wer = scoring.error_rates(scoring.count_errors(pairs))["wer"]
print(
    f"{right} of {len(tests)} lie closest to the voice asked for, of {len(means)}. WER {wer:.1f}%"
)
