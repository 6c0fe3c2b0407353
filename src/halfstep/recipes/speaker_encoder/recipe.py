"""From a corpus with speaker labels to a ``Recipe``."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Corpus, Utterance, hold_out, say_problems
from halfstep.data.features.augment import SPEEDS
from halfstep.engine.recipe import Recipe
from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.optim import muon
from halfstep.recipes.common import corpora
from halfstep.recipes.common.sizes import Plan
from halfstep.recipes.speaker_encoder import groups, verification
from halfstep.recipes.speaker_encoder.encoder import FEATURES, Encoder, read_shape, shape_file
from halfstep.recipes.speaker_encoder.options import SpeakerEncoderOptions
from halfstep.recipes.spec import Evaluation, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.report import pictures
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_LEAST_FRAMES = 10
_PICTURED = 400


@dataclass(frozen=True)
class Preset:
    shape: SpeakerEncoderConfig
    crops: int
    plan: Plan
    speeds: tuple[float, ...] = SPEEDS


PRESETS = {
    "tiny": Preset(
        SpeakerEncoderConfig(24, 1, 16, 60, 4, "logs", "mean"), 3, Plan(True, 4e-3, 14.4, 150, 100)
    ),
    "small": Preset(
        SpeakerEncoderConfig(128, 2, 64, 90, 3, "logs", "mean"),
        4,
        Plan(True, 2e-3, 144, 900, 500),
        (1.0, 0.86, 0.93, 1.07, 1.14),
    ),
    "base": Preset(SpeakerEncoderConfig(), 10, Plan(False, 1e-4, 1024, 1_000_000, 2000)),
}


def _voices(
    utterances: Sequence[Utterance],
    options: SpeakerEncoderOptions,
    speeds: Sequence[float] = (1.0,),
) -> Recordings:
    features = corpora.cache(options).features([u.audio for u in utterances], FEATURES, speeds)
    voices = Recordings(utterances, features, None)
    voices.leave_out(
        {r: "it has no speaker label" for r in voices.rows if not utterances[r].speaker}
    )
    short = [row for row in voices.rows if voices.frames(row) < _LEAST_FRAMES]
    voices.leave_out(dict.fromkeys(short, "it holds under 0.1 s of speech"))
    return voices


def check(utterances: Sequence[Utterance], options: SpeakerEncoderOptions) -> Recordings:
    return _voices(utterances, options)


def _hold_out(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """A tenth of the speakers if there are many, or else some utterances of each."""
    sizes = Counter(u.speaker for u in utterances if u.speaker)
    names = sorted(
        (n for n in sizes if sizes[n] > 1), key=lambda n: hashlib.sha256(ascii(n).encode()).digest()
    )
    if len(names) >= 30:
        held = set(names[: min(len(names) // 10, 60)])
        dev = [u for u in utterances if u.speaker in held]
        return [u for u in utterances if u.speaker not in held], dev[:: len(dev) // 2000 + 1]
    dev = []
    for name in (name for name in names if sizes[name] >= 4):
        own = [u for u in utterances if u.speaker == name]
        rest, some = hold_out(own)
        dev += some[:50] if len(some) > 1 else [*some, *hold_out(rest)[1]]
    chosen = set(map(id, dev))
    return [u for u in utterances if id(u) not in chosen], dev


def build(options: SpeakerEncoderOptions) -> Recipe:
    folder, source = saved.starting_point(options, "speaker-encoder")
    preset = PRESETS[options.preset or "small"]
    shape = read_shape(folder) if folder else preset.shape
    corpus, dev = corpora.for_training(options, needs_text=False, hold_out=_hold_out)
    _require_speakers(corpus)
    train = _voices(corpus.utterances, options, (1.0,) if options.no_augment else preset.speeds)
    valid = _voices(dev.utterances, options)
    left_out = corpora.account((corpus, dev), train, valid, options)
    if not (validates := verification.can_pair(valid)):
        say("There is no validation: that takes two speakers, and two utterances of one.")

    model = SpeakerEncoder(shape, FEATURES.bands).to(options.device)
    optimizer = muon.for_model(
        model, preset.plan.rate(options.lr, bool(source)), preset.plan.muon, ["linear"]
    )
    if source:
        source.start(model, optimizer)
    data = groups.Groups(train, preset.crops, shape.window_frames, not options.no_augment)
    seconds = np.full(len(data), preset.crops * shape.window_frames / FEATURES.frames_per_second)
    plan = preset.plan.for_corpus(seconds.sum())
    plan["batch_seconds"] = max(plan["batch_seconds"], min(4, len(data)) * seconds[0])
    if (options.batch_seconds or np.inf) < 2 * seconds[0]:
        raise UsageError(
            f"A step needs two speakers, so --batch-seconds is {2 * seconds[0]:g} or more."
        )
    identity = train.identity + hashlib.sha256(ascii([data.names, data.rows]).encode()).hexdigest()

    def evaluate(_: nn.Module) -> dict[str, float]:
        found = verification.verify(Encoder(model), valid)
        return found | {"score": found["eer"] - found["separation"]}  # for when the rate is 0

    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=groups.loss,
        data=Examples(data, seconds, groups.collate, identity, coupled=True),
        split=groups.halves,
        evaluate=evaluate if validates else None,
        objective="score",
        **plan,
        clip_norm=3.0,
        scores_first=bool(options.start_from),
        illustrate=lambda _: _picture(Encoder(model), valid if validates else train),
        files=shape_file(shape) | left_out,
    )


def _require_speakers(corpus: Corpus) -> None:
    if (count := len({u.speaker for u in corpus.utterances if u.speaker})) < 2:
        raise UsageError(
            f"A speaker encoder needs at least two speakers, and the data names {count}. Give the "
            "list a column 'speaker', or put each speaker's audio in a folder of its own."
        )


def _picture(encoder: Encoder, voices: Recordings) -> dict[str, bytes]:
    names = sorted({voices.utterances[row].speaker or "" for row in voices.rows})[:20]
    rows = [row for row in voices.rows if voices.utterances[row].speaker in names]
    rows = rows[:: len(rows) // _PICTURED + 1]
    colours = [names.index(voices.utterances[row].speaker or "") for row in rows]
    return {
        "embeddings.png": pictures.clusters(
            encoder.embed_features(map(voices.features.get, rows)), colours
        )
    }


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    return ReplayParts(
        SpeakerEncoder(read_shape(run), FEATURES.bands).to(device), groups.loss, groups.halves
    )


def evaluate(
    encoder: Encoder, options: SpeakerEncoderOptions, evaluation: Evaluation
) -> dict[str, float]:
    split = evaluation.split
    corpus = corpora.for_scoring(options, split, needs_text=False)
    if trials := evaluation.trials or verification.find_trials(options.data, split or "test"):
        say(f"Scoring the trials of {trials}.")
        voices = encoder.voices(corpus.utterances, corpora.cache(options))
    else:
        voices = _voices(corpus.utterances, options)
    corpora.require_some(voices, corpus, "score")
    say_problems(problems := corpus.problems + voices.problems, "'halfstep check' lists them all.")
    found = verification.verify(
        encoder, voices, verification.read_trials(trials, voices) if trials else None
    )
    return found | {"utterances": len(voices), "left_out": len(problems)}


SPEC = RecipeSpec(
    options=SpeakerEncoderOptions,
    build=build,
    loaded=Encoder,
    defaults=saved.with_preset,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    needs_text=False,
    evaluate=evaluate,
    for_replay=for_replay,
)
