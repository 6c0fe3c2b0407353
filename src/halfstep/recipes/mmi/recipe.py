"""From a corpus and its lexicon to a ``Recipe``."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.augment import SPEEDS
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.lexicon import Lexicon
from halfstep.data.text.units import usual_case
from halfstep.decoding import kneser_ney
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.precision.formats import FP32
from halfstep.recipes.common import corpora, searching
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.conformer import recipe as conformer
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.recipes.mmi import graphs
from halfstep.recipes.mmi.clips import Batch, Clips, collate
from halfstep.recipes.mmi.options import LETTERS, MmiOptions
from halfstep.recipes.mmi.recogniser import Description, MmiConformer, MmiRecogniser, say_unknown
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError, changed
from halfstep.runtime.system.console import say

NAME = "conformer-mmi"
UNKNOWN_WORDS = "unknown_words.txt"

_CTC_WEIGHT = 0.1
_LM_ORDER = 3
_VALIDATION_BEAM = 16


def loss(model: MmiConformer, batch: Batch) -> Loss:
    return Loss(model.scored(batch, _CTC_WEIGHT)[2].sum(), sum(batch.label_lengths))


def build(options: MmiOptions) -> Recipe:
    folder, source = saved.starting_point(options, NAME)
    corpus, dev = corpora.for_training(options)
    speeds = (1.0,) if options.no_augment else SPEEDS
    train, described = _pronounced(corpus.utterances, options, folder, bool(source), speeds)
    corpora.require_some(train, corpus)
    speech = MmiRecogniser(described)
    valid = speech.clips(dev.utterances, options)
    files = corpora.account((corpus, dev), train, valid, options) | described.files()
    unknown = "".join(f"{word}\t{count}\n" for word, count in train.unknown_words().most_common())
    files[UNKNOWN_WORDS] = unknown.encode()

    texts = [train.texts[row] for row in train.rows]
    asked = SearchOptions(beam=_VALIDATION_BEAM)
    if folder and not source:
        speech.search = searching.search_of(speech, folder / searching.OWN_LM, asked)
    else:
        content = "".join(kneser_ney.arpa(map(str.split, texts), _LM_ORDER)).encode()
        files[searching.OWN_LM] = content
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            (path := Path(scratch, searching.OWN_LM)).write_bytes(content)
            speech.search = searching.search_of(speech, path, asked)
    recipe = conformer.recipe_for(speech, train, valid, options, source, loss, collate, files)
    if source or not folder:  # a resumed run's is in its checkpoint
        speech.model.bigram.copy_(graphs.bigram(texts, described.lexicon))
    return recipe


def check(utterances: Sequence[Utterance], options: MmiOptions) -> Clips:
    folder, source = saved.starting_point(options, NAME)
    return _pronounced(utterances, options, folder, bool(source), (1.0,))[0]


def finish(options: MmiOptions) -> None:
    """Tune the search while the development set is at hand, so that the run can be moved."""
    assert options.out is not None
    speech = MmiRecogniser.load(options.out, options)
    with FP32.kernels(speech.model, torch.device(options.device or "cpu")):
        searching.equip(speech, options.out, SearchOptions(), options)


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    return ReplayParts(MmiRecogniser(Description.read(run)).model.to(device), loss)


def _lexicon_file(options: MmiOptions) -> Path | None:
    if options.lexicon:
        return None if options.lexicon == LETTERS else Path(options.lexicon)
    return lexicons.beside(options.data)


def _new_entries(options: MmiOptions, known: Lexicon, is_resumed: bool) -> Lexicon:
    """A model's own lexicon, or the words of the file that it is now given, in its phones."""
    path = _lexicon_file(options) if known.entries or options.lexicon else None
    if known.entries and options.lexicon == LETTERS:
        raise UsageError(
            "The model has phones, not letters. Give --lexicon a file, or leave it out."
        )
    if path is None or (is_resumed and not path.exists()):  # a run has its own copy
        return known
    found = known.with_entries(lexicons.read(path, known.case, options.encoding), path)
    if is_resumed and found != known and not options.accept_changes:
        raise changed(f"the lexicon {path} is not the one that it trained with")
    return found


def _pronounced(
    utterances: Sequence[Utterance],
    options: MmiOptions,
    folder: Path | None,
    has_source: bool,
    speeds: Sequence[float],
) -> tuple[Clips, Description]:
    """The clips that can be trained on, and a model's description for them."""
    if known := Description.read(folder) if folder else None:
        shape, filterbank = known.shape, known.filterbank
        lexicon = _new_entries(options, known.lexicon, not has_source)
        clips = Clips(utterances, lexicon.case, corpora.cache(options), filterbank, speeds)
    else:
        shape, path = PRESETS[options.preset or "small"].shape, _lexicon_file(options)
        filterbank, case = Filterbank(bands=shape.bands), usual_case(u.text for u in utterances)
        entries = lexicons.read(path, case, options.encoding) if path else None
        clips = Clips(utterances, case, corpora.cache(options), filterbank, speeds)
        lexicon = Lexicon.of(entries, [clips.texts[row] for row in clips.rows], case)
        origin = f"the {len(entries):,} words of {path}" if entries else "letters, with no lexicon"
        say(f"The {len(lexicon.phones)} phones come from {origin}.")
    clips.leave_out(clips.pronounce(lexicon))
    say_unknown(clips, f"which are trained as noise (a run lists them in {UNKNOWN_WORDS})")
    if clips.unknown_words().total() > clips.words().total() / 2:
        raise UsageError(
            "The lexicon lacks most of the transcripts' words. Give --lexicon one for this "
            f"corpus, or --lexicon {LETTERS}."
        )
    return clips, Description(shape, filterbank, lexicon)


SPEC = RecipeSpec(
    options=MmiOptions,
    build=build,
    loaded=MmiRecogniser,
    defaults=saved.with_preset,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    finish=finish,
    for_replay=for_replay,
)
