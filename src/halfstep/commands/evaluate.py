"""``halfstep evaluate``."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfstep.commands.shared.command import (
    Invocation,
    JsonFlag,
    ModelCommand,
    SplitFlag,
    require,
)
from halfstep.commands.shared.scores import print_scores
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.common.options import SearchOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag
from halfstep.runtime.system import files
from halfstep.runtime.system.console import is_main_process, say, warn

if TYPE_CHECKING:
    from halfstep.recipes.capabilities import Recogniser


@dataclass(frozen=True, kw_only=True)
class Evaluate(SearchOptions, JsonFlag, SplitFlag, ModelCommand):
    """Score a model on a corpus."""

    name = "evaluate"
    run_flags = (
        "data",
        "columns",
        "encoding",
        "allow_commands",
        "cache_size",
        "device",
        "precision",
    )

    errors: Path | None = flag(
        None,
        help="For a recogniser: a file, to get each wrong transcript aligned with its reference.",
        metavar="FILE",
    )
    ignore_spelling: bool = flag(
        False,
        help="For a recogniser: count 12 as twelve, well-known as well known, and the like.",
    )
    against: Path | None = flag(
        None,
        help="Another recogniser, decoded alike where it can be, for a paired significance test.",
        metavar="MODEL",
    )
    recogniser: str | None = flag(
        None,
        help="For a synthesizer: the model that transcribes its speech for a WER, or none. By "
        "default an English one from the hub.",
        suggestions=("none",),
        metavar="MODEL",
    )
    trials: Path | None = flag(
        None,
        help="For a speaker encoder: a list of trials. By default the corpus's, or else all pairs.",
        metavar="FILE",
    )

    def run(self, invocation: Invocation) -> None:
        """Score the model in the way that its capabilities allow, and print the scores."""
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Recogniser

        require(invocation.run_options().data, "the data to score on: a corpus folder, or a list")
        recipe = loading.recipe_of(self.model, self.recipe)
        spec = registry.spec(recipe)
        options = invocation.options_for(recipe)
        self._refuse_unusable_flags(recipe, options)
        if spec.offers(Recogniser):
            self._score_recogniser(recipe, options)
        elif spec.evaluate:
            print_scores(self._scores_by_spec(recipe, options), self.json)
        else:
            print_scores(self._scores_by_rebuilding(recipe, options), self.json)

    def _refuse_unusable_flags(self, recipe: str, options: RunOptions) -> None:
        from halfstep.recipes.capabilities import Embedder, Recogniser, Synthesizer, Vocoder
        from halfstep.recipes.common.synthesis import TextReader

        spec = registry.spec(recipe)
        if self.recogniser and not spec.offers(TextReader):
            raise UsageError(f"--recogniser is not for {recipe}.")
        if self.trials and not (spec.offers(Embedder) and spec.evaluate):
            raise UsageError(f"--trials is not for {recipe}.")
        generates = spec.evaluate and (spec.offers(Synthesizer) or spec.offers(Vocoder))
        if generates and options.precision not in (None, "auto", "fp32"):
            raise UsageError(f"{recipe} generates its audio in fp32. Leave out --precision.")
        if spec.offers(Recogniser):
            return
        search_flag = self.first_given()
        if search_flag:
            raise UsageError(f"{search_flag} is for recognisers, not for {recipe}. Leave it out.")
        if self.ignore_spelling:
            raise UsageError(f"--ignore-spelling is for recognisers, not for {recipe}.")
        if self.errors or self.against:
            raise UsageError(f"--errors and --against are for recognisers, not for {recipe}.")

    def _score_recogniser(self, recipe: str, options: RunOptions) -> None:
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import Recogniser
        from halfstep.recipes.common import corpora, searching
        from halfstep.recipes.common.assessment import assess

        if self.errors:
            files.require_new_file(self.errors, "--errors")
        if self.against:
            other_recipe = loading.recipe_of(self.against)
            if not registry.spec(other_recipe).offers(Recogniser):
                raise UsageError(
                    f"{self.against} is a model of {other_recipe}. Give --against a recogniser."
                )

        corpus = corpora.for_scoring(options, self.split)
        search = self.search_only()
        assessment = assess(self.model, options, corpus, search, recipe)
        say(f"Recognised {assessment.speed:.0f} s of audio a second.")
        if self.ignore_spelling:
            assessment = assessment.ignoring_spelling()
        scores = assessment.scores(self.nbest)
        if self.against:
            other_search = searching.supported_search_options(
                search, loading.class_of(self.against, other_recipe)
            )
            other = assess(self.against, options, corpus, other_search)
            if self.ignore_spelling:
                other = other.ignoring_spelling()
            scores["against"] = {"model": str(self.against)} | assessment.compare_with(other)
        try:
            print_scores(scores, self.json)
        finally:  # also if the reader has gone, as under `| head`
            if self.errors and is_main_process():
                content = assessment.aligned_errors().encode(errors="replace")
                files.write_output(self.errors, content, "--errors")
        notice = assessment.spelling_notice()
        if notice:
            warn(notice)

    def _scores_by_spec(self, recipe: str, options: RunOptions) -> dict[str, Any]:
        import torch

        from halfstep.precision import inference
        from halfstep.recipes import loading
        from halfstep.recipes.capabilities import LoadedModel, Synthesizer, Vocoder
        from halfstep.recipes.common.synthesis import TextReader
        from halfstep.recipes.spec import Evaluation
        from halfstep.runtime import distributed
        from halfstep.runtime.system import hardware

        evaluate = registry.spec(recipe).evaluate
        assert evaluate is not None
        device = hardware.pick_device(options.device)
        distributed.join(device)
        options = replace(options, device=str(device))
        loaded = loading.load(self.model, LoadedModel, options, recipe)
        judge = None
        if isinstance(loaded, TextReader):
            judge = self._judge(loaded.language, RunOptions(device=options.device))
        evaluation = Evaluation(split=self.split, recogniser=judge, trials=self.trials)
        job = partial(evaluate, loaded, options, evaluation)
        with torch.no_grad():
            if isinstance(loaded, Synthesizer | Vocoder):
                with loading.in_fp32(loaded.model):
                    return job()
            numerics = loading.numerics_for(self.model, loaded.model, options.precision)
            return inference.run(job, loaded.model, numerics, is_finite=inference.are_finite)

    def _judge(self, language: str, options: RunOptions) -> "Recogniser | None":
        """Open the recogniser that transcribes a synthesizer's speech, if there can be one."""
        from halfstep.data.text import languages
        from halfstep.recipes import loading
        from halfstep.recipes.common.options import DEFAULT_RECOGNISER

        if self.recogniser == "none":
            return None
        if self.recogniser:
            return loading.load_recogniser(Path(self.recogniser), options)
        if languages.code(language) != "en":
            say("There is no WER without a --recogniser. The default one knows English only.")
            return None
        try:
            return loading.load_recogniser(DEFAULT_RECOGNISER, options)
        except UsageError as error:
            say(f"There is no WER without a --recogniser. {error}")
            return None

    def _scores_by_rebuilding(self, recipe: str, options: RunOptions) -> dict[str, Any]:
        """Build the recipe again with the data as ``--valid``, and validate the model."""
        from halfstep.engine.run.selection import validate
        from halfstep.recipes import loading

        if self.split:
            raise UsageError(f"{recipe} scores the data as its --valid, whole. Leave out --split.")
        built = loading.rebuild(self.model, recipe, valid=options.data, device=options.device)
        if built.evaluate is None:
            raise UsageError(f"{recipe} cannot be evaluated. Give its Recipe an 'evaluate'.")
        return validate(built, loading.numerics_for(self.model, built.model, options.precision))
