"""Giving a recogniser a beam search, with weights that are tuned once and saved."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from halfstep.data.corpus.utterance import Corpus, Utterance, kind_of, say_problems
from halfstep.decoding import tuning
from halfstep.decoding.beam import Search, Weights
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.capabilities import LoadedModel
from halfstep.recipes.common import corpora, language_models, pretrained, recognition
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.options import DEFAULT_BEAM, SearchOptions
from halfstep.recipes.store import saved, tunings
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.store.tunings import Tuning
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say

OWN_LM = "lm.arpa"

_MOST_TUNING_UTTERANCES = 500


def usable_part(search: SearchOptions, loaded: type[LoadedModel] | None) -> SearchOptions:
    """Give as much of a search as a model of that class takes."""
    if loaded is None or not issubclass(loaded, CtcRecogniser):
        return SearchOptions()
    if loaded.needs_search:
        return search
    return replace(search, lexicon=None) if search.lm else SearchOptions()


def search_of(
    speech: CtcRecogniser, lm: Path, asked: SearchOptions, encoding: str | None = None
) -> Search:
    own = speech.use_lexicon(asked.lexicon, encoding)
    model = language_models.load(lm, own, encoding)
    spelled = dict(speech.spelled(word) for word in model.numbers)
    pairs = [(word, way) for word, ways in spelled.items() for way in ways]
    if not any(model.knows(word) for word, _ in pairs):
        raise UsageError(f"The model can say no word of {lm}. Give one of the model's language.")
    if lost := sorted(word for word, ways in spelled.items() if not ways):
        lacks = "The lexicon lacks" if own else "The model cannot spell"
        say(f"{lacks} {len(lost):,} word(s) of {lm.name}, such as: {' '.join(lost[:10])}")
    rescorer = (
        language_models.load(asked.rescore_lm, encoding=encoding) if asked.rescore_lm else None
    )
    beam = max(asked.beam or DEFAULT_BEAM, asked.nbest or 0)
    return Search(pairs, speech.alphabet, model, rescorer, beam)


def equip(
    speech: Any,
    model: Path,
    asked: SearchOptions,
    options: RunOptions,
    scored: Sequence[Utterance] = (),
) -> None:
    """Set ``speech.search`` and its weights, if a language model is asked for or comes with it."""
    if not isinstance(speech, CtcRecogniser):
        if asked.first_given():
            takers = ", ".join(registry.offering(CtcRecogniser))
            raise UsageError(f"{asked.first_given()} is for {takers}. Leave it out.")
        return
    home = None if pretrained.is_foreign(model) else saved.home_of(model)
    lm = asked.lm or (home / OWN_LM if home and speech.needs_search else None)
    if lm is None:
        if asked.first_given():
            raise UsageError(
                f"{asked.first_given()} needs a language model. Give --lm too; 'halfstep lm' makes "
                "one."
            )
        return
    given = {"lm": asked.lm_weight, "word_bonus": asked.word_bonus}
    is_all_given = None not in given.values() and not asked.rescore_lm
    if is_all_given and asked.valid:
        raise UsageError("With --lm-weight and --word-bonus, nothing is tuned. Leave out --valid.")
    speech.search = search_of(speech, lm, asked, options.encoding)
    tuned = None if is_all_given else _tuning(speech, home, lm, asked, options)
    if tuned and (shared := len(set(tuned.on) & set(map(tunings.mark, scored)))):
        say(f"The search was tuned on {shared} of these utterances, which flatters their score.")
    chosen = {name: value for name, value in given.items() if value is not None}
    speech.weights = replace(tuned.weights if tuned else Weights(), **chosen)


def _tuning(
    speech: Any, home: Path | None, lm: Path, asked: SearchOptions, options: RunOptions
) -> Tuning | None:
    """The one saved for this model and these files, or else a new one, or else a sibling's."""
    key = tunings.key(speech.model, [lm, asked.rescore_lm, asked.lexicon])
    alike = [found for found in tunings.read(home, key) if found.files == key[1]]
    exact = [found for found in alike if found.model == key[0]]
    if exact and not asked.valid:
        return min(exact, key=lambda found: found.by_request)
    dev = _development_set(home, asked, options)
    some = [u for u in dev.utterances if kind_of(u.split) != "test"]
    clips = speech.clips(some[:: len(some) // _MOST_TUNING_UTTERANCES + 1], options)
    if asked.valid and not len(clips):
        say_problems(dev.problems + clips.problems, "'halfstep check' lists them all.")
        raise UsageError("--valid has no usable utterance outside a test split. Give other data.")
    if not len(clips):
        whose = "those tuned for other weights of this run" if alike else "the defaults"
        say(f"There is no development set to tune the search on, so it has {whose}. See --valid.")
        return min(alike, key=lambda found: found.by_request, default=None)
    weights = _tuned(speech, clips)
    rescoring = f", {weights.rescore_share:.0%} from the rescoring model" * bool(asked.rescore_lm)
    say(
        f"Tuned on {len(clips)} development utterance(s): language model weight {weights.lm:g}"
        f"{rescoring}, word bonus {weights.word_bonus:g}."
    )
    marks = [tunings.mark(clips.utterances[row]) for row in clips.rows]
    tunings.save(home, found := Tuning(*key, weights, bool(asked.valid), marks))
    return found


@torch.no_grad()
def _tuned(speech: Any, clips: Any) -> Weights:
    frames, references = [], []
    for indices in recognition.batches(clips):
        frames += speech.frames([clips[index] for index in indices])[0]
        references += [recognition.as_scored(clips.texts[clips.rows[i]]) for i in indices]
    return tuning.tune(
        references, lambda w: [speech.search(each, w) for each in frames], recognition.as_scored
    )


def _development_set(home: Path | None, asked: SearchOptions, options: RunOptions) -> Corpus:
    reader = corpora.reader(options)
    if asked.valid:
        return reader.split(asked.valid, "dev", or_all=True)
    if home:
        trained = replace(
            RunConfig.read(home).options_as(RunOptions), allow_commands=options.allow_commands
        )
        try:
            return corpora.for_training(trained, quietly=True)[1]
        except UsageError as error:
            say(f"The run's development set is out of reach: {first_line(error)}.")
    with suppress(UsageError):
        return reader.split(options.data, "dev", or_all=False)
    return Corpus()
