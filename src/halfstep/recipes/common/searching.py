"""Giving a recogniser a beam search, with weights that are tuned once and saved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from halfstep.data.corpus.records import Corpus, Utterance, say_readings
from halfstep.data.corpus.split_names import split_kind
from halfstep.data.text import scripts
from halfstep.decoding.beam import BeamSearch, Hypothesis, Weights
from halfstep.decoding.tuning import tune
from halfstep.engine.options import RunOptions
from halfstep.precision import inference
from halfstep.recipes import registry
from halfstep.recipes.capabilities import LoadedModel, Recogniser
from halfstep.recipes.common import corpora, hf_checkpoints, language_models
from halfstep.recipes.common.ctc import CtcRecogniser, PhoneRecogniser, TransducerRecogniser
from halfstep.recipes.common.options import DEFAULT_BEAM, DEFAULT_TRANSDUCER_BEAM, SearchOptions
from halfstep.recipes.common.recogniser_scores import scoring_batches
from halfstep.recipes.common.recognition import ClipSet
from halfstep.recipes.store import saved, tunings
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.store.tunings import Tuning
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say, warn

OWN_LM = "lm.arpa"
"""The language model in the run folder of a ``PhoneRecogniser``."""

_MAX_TUNING_UTTERANCES = 500
_WORDS_SHOWN = 10
_NOTABLE_OOV_RATE = 0.05


def supported_search_options(
    search: SearchOptions, loaded: type[LoadedModel] | None
) -> SearchOptions:
    """Give as much of a search as a model of that class takes."""
    if loaded is None or not issubclass(loaded, CtcRecogniser):
        return SearchOptions()
    if issubclass(loaded, PhoneRecogniser):
        return search
    if search.lm is None and issubclass(loaded, TransducerRecogniser):
        return SearchOptions(beam=search.beam, nbest=search.nbest)
    if search.lm is None:
        return SearchOptions()
    return replace(search, lexicon=None)


def attach_search(
    recogniser: Recogniser,
    model: Path,
    search: SearchOptions,
    options: RunOptions,
    to_score: Sequence[Utterance] = (),
) -> None:
    """Give a recogniser its beam search, if a language model is asked for or comes with it.

    Args:
        recogniser: Gets its ``search`` and ``search_weights``.
        model: Where it was loaded from.
        search: The flags of the search.
        options: The command's. They say how data is read.
        to_score: What it will be scored on. It is said if the search was tuned on any of that, or
            lacks many of its words.
    """
    given_flag = search.first_given()
    if not isinstance(recogniser, CtcRecogniser):
        if given_flag:
            takers = ", ".join(registry.offering(CtcRecogniser))
            raise UsageError(f"{given_flag} is for {takers}. Leave it out.")
        return

    home = None if hf_checkpoints.is_transformers_model(model) else saved.folder_of(model)
    lm = search.lm
    if lm is None and home and isinstance(recogniser, PhoneRecogniser):
        lm = home / OWN_LM
    if isinstance(recogniser, TransducerRecogniser):
        recogniser.beam = _transducer_beam(search)
        given_flag = replace(search.search_only(), beam=None, nbest=None).first_given()
    if lm is None:
        if search.lexicon and not isinstance(recogniser, PhoneRecogniser):
            raise _needless_lexicon_error()
        if given_flag:
            raise UsageError(
                f"{given_flag} needs a language model. Give --lm too; 'halfstep lm' makes one."
            )
        return

    needs_tuning = _needs_tuning(search)
    if search.valid and not needs_tuning:
        raise UsageError("With --lm-weight and --word-bonus, nothing is tuned. Leave out --valid.")
    recogniser.search = make_search(recogniser, lm, search, options.encoding)
    _say_if_out_of_vocabulary(recogniser, to_score, "to be scored")

    weights = Weights()
    tuning = _saved_or_new_tuning(recogniser, home, lm, search, options) if needs_tuning else None
    if tuning:
        _say_if_tuned_on(tuning, to_score)
        weights = tuning.weights
    if search.lm_weight is not None:
        weights = replace(weights, lm=search.lm_weight)
    if search.word_bonus is not None:
        weights = replace(weights, word_bonus=search.word_bonus)
    recogniser.search_weights = weights


def _transducer_beam(search: SearchOptions) -> int | None:
    """Give how many hypotheses a transducer scores. With ``--lm``, ``--beam`` is that search's."""
    if not (search.lm or search.beam or search.nbest):
        return None
    own_beam = None if search.lm else search.beam
    return max(own_beam or DEFAULT_TRANSDUCER_BEAM, search.nbest or 0)


def make_search(
    recogniser: CtcRecogniser, lm: Path, search: SearchOptions, encoding: str | None = None
) -> BeamSearch:
    """Make a beam search over the words of a language model and of the recogniser's lexicon."""
    lexicon_words = _lexicon_words(recogniser, search.lexicon, encoding)
    language_model = language_models.load(lm, lexicon_words, encoding, recogniser.normaliser.lower)

    sequences_by_word = dict(recogniser.spell(word) for word in language_model.numbers)
    spellings = [
        (word, sequence) for word, sequences in sequences_by_word.items() for sequence in sequences
    ]
    if not any(language_model.knows(word) for word, _ in spellings):
        raise UsageError(f"The model can say no word of {lm}. Give one of the model's language.")
    lost = sorted(word for word, sequences in sequences_by_word.items() if not sequences)
    if lost:
        cause = "The lexicon lacks" if lexicon_words else "The model cannot spell"
        examples = " ".join(lost[:_WORDS_SHOWN])
        warn(f"{cause} {len(lost):,} word(s) of {lm.name}, such as: {examples}")

    rescorer = None
    if search.rescore_lm:
        rescorer = language_models.load(
            search.rescore_lm, (), encoding, recogniser.normaliser.lower
        )
    beam = max(search.beam or DEFAULT_BEAM, search.nbest or 0)
    return BeamSearch(spellings, recogniser.alphabet, language_model, rescorer, beam)


def _lexicon_words(
    recogniser: CtcRecogniser, lexicon: Path | None, encoding: str | None
) -> Sequence[str]:
    """Apply ``--lexicon``, and give the words that are known without a language model."""
    if isinstance(recogniser, PhoneRecogniser):
        if lexicon:
            recogniser.use_lexicon(lexicon, encoding)
        return recogniser.lexicon_words
    if lexicon:
        raise _needless_lexicon_error()
    return ()


def _needless_lexicon_error() -> UsageError:
    takers = ", ".join(registry.offering(PhoneRecogniser))
    return UsageError(
        f"--lexicon is for {takers}. This model spells the words of an --lm by itself, so leave "
        "it out."
    )


def _needs_tuning(search: SearchOptions) -> bool:
    """Tell whether a weight is left open. The rescoring model's share has no flag."""
    return search.lm_weight is None or search.word_bonus is None or search.rescore_lm is not None


def _say_if_tuned_on(tuning: Tuning, to_score: Sequence[Utterance]) -> None:
    digests = {tunings.utterance_digest(utterance) for utterance in to_score}
    in_both = len(digests.intersection(tuning.on))
    if in_both:
        warn(f"The search was tuned on {in_both} of these utterances, which flatters their score.")


def _say_if_out_of_vocabulary(
    recogniser: CtcRecogniser, utterances: Sequence[Utterance], which: str
) -> None:
    """Warn if the search can never give many of the words of some transcripts."""
    if isinstance(recogniser, PhoneRecogniser) and recogniser.lexicon_words:
        return  # it names the words that its lexicon lacks
    assert recogniser.search is not None
    words = [
        word
        for utterance in utterances
        for word in recogniser.normaliser(utterance.text).split()
        if not scripts.has_unspaced(word)  # which the search may join from several
    ]
    unknown = [word for word in words if not recogniser.search.can_give(word)]
    if len(unknown) > _NOTABLE_OOV_RATE * len(words):
        examples = " ".join(word for word, _ in Counter(unknown).most_common(_WORDS_SHOWN))
        warn(
            f"{len(unknown) / len(words):.0%} of the words {which} are out of vocabulary (OOV), "
            f"such as: {examples}. The search gives other words in their place, which can be worse "
            "than no search. Give an --lm of more text."
        )


def _saved_or_new_tuning(
    recogniser: CtcRecogniser,
    home: Path | None,
    lm: Path,
    search: SearchOptions,
    options: RunOptions,
) -> Tuning | None:
    """Give the tuning that is saved for these weights and files, or else make and save one.

    With no development set, that of another checkpoint of the run serves, if there is one.
    """
    key = tunings.key_of(recogniser.model, [lm, search.rescore_lm, search.lexicon])
    same_files = [tuning for tuning in tunings.read(home, key) if tuning.files == key.files]
    same_model = [tuning for tuning in same_files if tuning.model == key.model]
    if same_model and not search.valid:
        return tunings.preferred(same_model)

    clips = _tuning_clips(recogniser, home, search, options)
    if not len(clips):
        fallback = "those tuned for other weights of this run" if same_files else "the defaults"
        warn(
            f"There is no development set to tune the search on, so its weights are {fallback}. "
            "Give --valid to tune them."
        )
        return tunings.preferred(same_files)

    tuned_on = [clips.utterances[row] for row in clips.rows]
    _say_if_out_of_vocabulary(recogniser, tuned_on, "of the development set")
    weights = _tune_weights(recogniser, clips)
    rescoring = ""
    if search.rescore_lm:
        rescoring = f", {weights.rescore_share:.0%} from the rescoring model"
    say(
        f"Tuned on {len(clips)} development utterance(s): language model weight {weights.lm:g}"
        f"{rescoring}, word bonus {weights.word_bonus:g}."
    )
    tuning = Tuning(
        model=key.model,
        files=key.files,
        weights=weights,
        by_request=bool(search.valid),
        on=[tunings.utterance_digest(utterance) for utterance in tuned_on],
    )
    tunings.save(home, tuning)
    return tuning


def _tuning_clips(
    recogniser: CtcRecogniser, home: Path | None, search: SearchOptions, options: RunOptions
) -> ClipSet:
    """Give an even sample of the development set, with nothing of a test split."""
    dev = _development_set(home, search, options)
    utterances = [
        utterance for utterance in dev.utterances if split_kind(utterance.split) != "test"
    ]
    stride = len(utterances) // _MAX_TUNING_UTTERANCES + 1
    clips = recogniser.clips(utterances[::stride], options)
    if search.valid and not len(clips):
        corpora.say_left_out(dev.problems + clips.problems)
        raise UsageError("--valid has no usable utterance outside a test split. Give other data.")
    return clips


def _development_set(home: Path | None, search: SearchOptions, options: RunOptions) -> Corpus:
    """Read ``--valid``, or else the run's development set, or else that of the command's data."""
    reader = corpora.reader(options)
    if search.valid:
        valid = reader.split(search.valid, "dev", or_all=True)
        say_readings(valid.readings)
        return valid
    if home:
        # The run's data is read in the run's encoding, but only this command can allow commands.
        run_options = RunConfig.read(home).options_as(RunOptions)
        run_options = replace(run_options, allow_commands=options.allow_commands, out=home)
        try:
            _, dev = corpora.for_training(run_options, quietly=True, may_trust=True)
        except UsageError as error:
            warn(f"The run's development set is out of reach: {first_line(error)}.")
        else:
            return dev
    try:
        return reader.split(options.data, "dev", or_all=False)
    except UsageError:
        return Corpus()


@torch.no_grad()
def _tune_weights(recogniser: CtcRecogniser, clips: ClipSet) -> Weights:
    """Find the weights that give the lowest WER. The model runs once, and the search many times."""
    as_scored = recogniser.normaliser.for_scoring
    searches = []
    references = []
    for indices in scoring_batches(clips, recogniser.model):
        batch = [clips[index] for index in indices]
        for part in inference.in_parts_that_fit(recogniser.searches, batch):
            searches += part
        references += [as_scored(clips.texts[clips.rows[index]]) for index in indices]

    def decode(weights: Weights) -> list[list[Hypothesis]]:
        return [search(weights) for search in searches]

    return tune(references, decode, as_scored)
