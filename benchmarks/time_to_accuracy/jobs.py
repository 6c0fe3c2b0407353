"""What is trained on what, against which peer, and to which WER."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halfstep.data.corpus.layouts.splits import CorpusReader

_PEERS = Path(__file__).parent.parent / "peers"
_EVERY_NTH_SPEAKER = 8
"""These are the development set."""


class Runner(NamedTuple):
    """A command that trains, without its lists and its folder."""

    name: str
    command: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A task that both sides train for."""

    corpus: str
    target_wer: float
    """The best WER of the peer's best run, rounded up to a multiple of 5."""
    ours: tuple[Runner, ...]
    peer: str
    peer_script: str
    peer_learning_rates: tuple[float, ...]

    def peer_runners(self) -> list[Runner]:
        """Give the peer at each of its learning rates."""
        script = str(_PEERS / self.peer_script)
        return [
            Runner(f"{self.peer}, learning rate {lr:g}", (sys.executable, script, f"--lr={lr}"))
            for lr in self.peer_learning_rates
        ]


def _halfstep(name: str, recipe: str, *flags: str) -> Runner:
    command = (sys.executable, "-m", "halfstep", "train", recipe, "--device=cpu", "--workers=0")
    return Runner(name, (*command, *flags))


# The fine-tuning runs validate on the way, as their peers do, and not just at an epoch's end.
JOBS = {
    "conformer": Job(
        corpus="an4",
        target_wer=25,
        ours=(_halfstep("halfstep", "conformer"),),
        peer="SpeechBrain",
        peer_script="conformer_from_scratch.py",
        peer_learning_rates=(5e-4, 1e-3, 1.5e-3, 2e-3, 3e-3),
    ),
    "wav2vec2": Job(
        corpus="speechocean",
        target_wer=35,
        ours=(_halfstep("halfstep", "wav2vec2", "--validate-every-steps=90"),),
        peer="Trainer",
        peer_script="wav2vec2_fine_tuning.py",
        peer_learning_rates=(5e-5, 1e-4, 3e-4),
    ),
    "whisper": Job(
        corpus="speechocean",
        target_wer=25,
        ours=(
            _halfstep("halfstep", "whisper", "--validate-every-steps=100"),
            _halfstep("halfstep --narrow", "whisper", "--narrow", "--validate-every-steps=31"),
            _halfstep(
                "halfstep --narrow, tuned",
                "whisper",
                "--narrow",
                "--lr=3.75e-5",
                "--no-augment",
                "--no-forgetting-check",
                "--validate-every-steps=67",
            ),
        ),
        peer="Trainer",
        peer_script="whisper_fine_tuning.py",
        peer_learning_rates=(2e-5, 3.75e-5, 1e-4),
    ),
}


def copy_corpus(corpus: Path, folder: Path) -> tuple[Path, Path]:
    """Copy a corpus's training split, and give its training list and its development list."""
    utterances = CorpusReader().split([corpus], "train", or_all=False).utterances
    speakers = sorted({utterance.speaker for utterance in utterances})
    held_out = set(speakers[::_EVERY_NTH_SPEAKER])
    train = folder / "train.tsv"
    dev = folder / "dev.tsv"
    lines = {train: ["path\ttext\n"], dev: ["path\ttext\n"]}
    for utterance in utterances:
        name = utterance.audio.path.name
        shutil.copyfile(utterance.audio.path, folder / name)
        listing = dev if utterance.speaker in held_out else train
        lines[listing].append(f"{name}\t{utterance.text}\n")
    for listing, its_lines in lines.items():
        listing.write_text("".join(its_lines), encoding="utf-8")
    return train, dev
