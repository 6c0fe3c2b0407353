"""From a corpus to a ``Recipe``, for either Tacotron."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.utterance import Utterance, say_problems
from halfstep.data.features.mel_settings import PUBLISHED
from halfstep.data.text import pronouncing
from halfstep.data.text.symbols import Symbols, looks_english
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.tacotron import losses
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.optim import muon
from halfstep.recipes.common import corpora, mels
from halfstep.recipes.speaker_encoder.encoder import Encoder
from halfstep.recipes.spec import Evaluation, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.recipes.tacotron import presets, scores
from halfstep.recipes.tacotron.clips import Batch, Clips, collate
from halfstep.recipes.tacotron.options import SynthesisOptions, TacotronOptions
from halfstep.recipes.tacotron.synthesizer import TacotronSynthesizer, encoder_of
from halfstep.recipes.tacotron.voice import Description, Voice
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_GUIDE_WEIGHT = 1.0
_ENDS = ("embedding", "frames", "post_frames")


def loss(model: Synthesizer, batch: Batch, guided: bool = True) -> Loss:
    spoken = scores.forced(model, batch)
    total, count = losses.reconstruction(model, spoken, batch.mels, batch.lengths)
    if guided:
        steps = [-(-length // model.r) for length in batch.lengths]
        astray = losses.off_diagonal(spoken.attention, steps, batch.text_lengths)
        total = total + _GUIDE_WEIGHT * model.r * astray
    return Loss(total, count)


def _symbols(
    known: Symbols | None, utterances: Sequence[Utterance], options: SynthesisOptions
) -> Symbols:
    """The table is yet to be extended by what the texts need."""
    symbols, language = known or Symbols(), options.language
    if (
        not language
        and symbols.language == "en"
        and not looks_english(u.text for u in utterances[:5000])
    ):
        if options.phonemes == "espeak":
            raise UsageError(
                "The text is not English. Give espeak-ng its language, as in --language de."
            )
        language = "other"
        say("The text is not English, so numbers and abbreviations are not spelled out.")
    symbols = replace(symbols, language=language or symbols.language)
    if options.phonemes == "espeak":
        return replace(symbols, espeak=True, dictionary={})
    if options.phonemes:
        return replace(
            symbols, espeak=False, dictionary=pronouncing.read_dictionary(Path(options.phonemes))
        )
    return symbols


def _begin(
    name: str, utterances: Sequence[Utterance], options: SynthesisOptions
) -> tuple[Clips, presets.Preset, Encoder | None, saved.Saved | None]:
    """The training clips, which carry the model's description."""
    folder, source = saved.starting_point(options, name)
    encoder = encoder_of(folder, options)
    preset = presets.preset(
        name, options.preset or "small", encoder.model.shape.embedding if encoder else 0
    )
    if folder:
        known = Description.read(folder)
    else:
        known = Description(
            preset.shape, mels.choose(options, PUBLISHED[preset.features]), Symbols()
        )
    if resumes := bool(folder and not source):
        clips = Clips(utterances, corpora.cache(options), known, encoder)
        lacking = {row: known.symbols.missing([clips.spelled[row]]) for row in clips.rows}
        clips.leave_out(
            {r: f"the model has no symbol for {s[0]!r}" for r, s in lacking.items() if s}
        )
    else:
        known = replace(known, symbols=_symbols(known.symbols, utterances, options))
        clips = Clips(utterances, corpora.cache(options), known, encoder)
    if len(clips) and not resumes:
        symbols = known.symbols.extended(clips.spelled[row] for row in clips.rows)
        if source and (added := symbols.table[len(known.symbols.table) :]):
            say(f"The symbol table grows by {len(added)}: {' '.join(added[:60])}")
        clips.described = replace(known, symbols=symbols, **clips.measured())  # type: ignore[arg-type]
    return clips, preset, encoder, source


def build(name: str, options: SynthesisOptions) -> Recipe:
    corpus, dev = corpora.for_training(options)
    train, preset, encoder, source = _begin(name, corpus.utterances, options)
    described = train.described
    valid = Clips(dev.utterances, corpora.cache(options), described, encoder)
    left_out = corpora.account((corpus, dev), train, valid, options)

    model = described.model().to(options.device)
    optimizer = muon.for_model(
        model, preset.plan.rate(options.lr, bool(source)), preset.plan.muon, _ENDS
    )
    phases = () if options.start_from else preset.phases
    if source:
        source.start(model, optimizer)
    if isinstance(options, TacotronOptions) and options.reduction:
        phases = presets.parse_phases(options.reduction, model.most_r)
    if phases:
        model.set_r(min(r for r, _ in phases))  # so that batches are sized for the longest loop

    def prepare(_: nn.Module, step: int, total: int) -> None:
        model.set_r(presets.r_at(phases, step, total))

    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=partial(loss, guided=not options.no_guided_attention),
        data=Examples(
            train, train.seconds, partial(collate, silence=model.silence), train.identity
        ),
        evaluate=partial(scores.validate, clips=valid) if len(valid) else None,
        **preset.plan.for_corpus(sum(train.seconds)),
        clip_norm=1.0,
        alarm=scores.flat_alarm,
        scores_first=bool(options.start_from),
        prepare=prepare if phases else None,
        illustrate=lambda _: scores.illustrate(
            Voice(described, model), valid if len(valid) else train
        ),
        files=described.file() | left_out | (encoder.files(saved.ENCODER) if encoder else {}),
    )


def check(name: str, utterances: Sequence[Utterance], options: SynthesisOptions) -> Clips:
    return _begin(name, utterances, options)[0]


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    return ReplayParts(Description.read(run).model().to(device), loss)


def evaluate(
    synthesizer: TacotronSynthesizer, options: SynthesisOptions, evaluation: Evaluation
) -> dict[str, float]:
    voice = synthesizer.voice
    corpus = corpora.for_scoring(options, evaluation.split)
    encoder = synthesizer.speaker_encoder()
    clips = Clips(corpus.utterances, corpora.cache(options), voice.described, encoder)
    corpora.require_some(clips, corpus, "score")
    say_problems(problems := corpus.problems + clips.problems, "'halfstep check' lists them all.")
    found = scores.speak_freely(voice, clips, evaluation.recogniser) | scores.validate(
        voice.model, clips
    )
    return found | {"left_out": len(problems)}


def spec_for(name: str, options: type[SynthesisOptions]) -> RecipeSpec[SynthesisOptions]:
    """Make the spec of ``tacotron`` or of ``tacotron2``."""
    return RecipeSpec(
        options=options,
        build=partial(build, name),
        loaded=TacotronSynthesizer,
        defaults=saved.with_preset,
        stores_lr=True,
        handles_start_from=True,
        check=partial(check, name),
        evaluate=evaluate,
        for_replay=for_replay,
    )


SPEC = spec_for("tacotron", TacotronOptions)
