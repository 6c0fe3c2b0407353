"""Reading a CTC checkpoint's feature extractor, its classes, and MMS's language."""

from typing import Any

from halfstep.recipes.common import hf_checkpoints, hugging_face, mms
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor, HfTokenizer
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.pretrained.options import PretrainedOptions
from halfstep.recipes.pretrained.subwords import Subwords
from halfstep.recipes.wav2vec2 import heads
from halfstep.recipes.wav2vec2 import recogniser as wav2vec2
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary
from halfstep.runtime.errors import UsageError


def load_extractor(name: str, config: HfConfig) -> HfExtractor:
    """Load a checkpoint's feature extractor. Only that of raw waveforms can be guessed."""
    if hasattr(config, "conv_stride"):
        return wav2vec2.load_extractor(name, config)
    auto_class = hugging_face.import_transformers().AutoFeatureExtractor
    extractor = hf_checkpoints.find_extractor(name, auto_class)
    if extractor is None:
        raise UsageError(
            f"{name} has no feature extractor. Copy the preprocessor_config.json of the model that "
            "it was made from into that folder."
        )
    return extractor


def read_units(
    origin: Origin, config: HfConfig, language: str | None
) -> Vocabulary | Subwords | None:
    """Read the classes of a checkpoint's head, if it has a tokenizer. ``language`` is MMS's."""
    transformers = hugging_face.import_transformers()

    def load_subwords(place: str) -> Subwords | None:
        if not hf_checkpoints.has_file(place, "tokenizer.json"):
            return None
        settings = transformers.models.auto.tokenization_auto.get_tokenizer_config(place)
        if str(settings.get("tokenizer_class")).startswith("Wav2Vec2"):
            return None
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        _require_fit(tokenizer, config, origin.name)
        return Subwords(tokenizer, config.vocab_size, getattr(config, blank_field(config)))

    subwords = hf_checkpoints.find_part(origin.name, "tokenizer", load_subwords)
    return subwords or heads.read_vocabulary(origin, config, language)


def blank_field(config: HfConfig) -> str:
    """Name the field of a config that has the blank's class."""
    return "blank_token_id" if hasattr(config, "blank_token_id") else "pad_token_id"


def make_processor(config: HfConfig, extractor: HfExtractor, tokenizer: HfTokenizer) -> Any:
    """Pair a feature extractor and a tokenizer, in the processor class of the model's family."""
    transformers = hugging_face.import_transformers()
    processor_class = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if processor_class is None or type(tokenizer).__name__.startswith("Wav2Vec2"):
        is_bert = config.model_type == "wav2vec2-bert"
        name = "Wav2Vec2BertProcessor" if is_bert else "Wav2Vec2Processor"
        processor_class = getattr(transformers, name)
    return processor_class(extractor, tokenizer)


def chosen_language(languages: mms.Languages | None, options: PretrainedOptions) -> str | None:
    """Give MMS's name for ``--language``. Only a new head can do without an adapter for it."""
    if languages is None or options.language is None:
        return None
    name = languages.find(options.language)
    if name is None and not options.new_head:
        raise UsageError(
            f"{languages.lack_of(options.language)} Give --language its ISO 639-3 code. To teach "
            "the model a new language, train it with --new-head."
        )
    return name


def require_default_language(languages: mms.Languages, spoken: str | None) -> None:
    """Refuse to train MMS's default adapter unasked, on a language that has its own."""
    names = languages.matching(spoken) if spoken else []
    if names and languages.default not in names:
        raise UsageError(
            f"The data's language is '{spoken}', and {languages.checkpoint} starts with the "
            f"adapter for '{languages.default}'. Choose one: --language {names[0]}"
        )


def _require_fit(tokenizer: HfTokenizer, config: HfConfig, name: str) -> None:
    """Refuse a tokenizer with subwords that the head has no class for."""
    added = tokenizer.added_tokens_decoder
    last = max(number for number in tokenizer.get_vocab().values() if number not in added)
    if last >= config.vocab_size:
        raise UsageError(
            f"The CTC head of {name} has {config.vocab_size} classes, but its tokenizer has "
            f"{len(tokenizer)} tokens. Put the one that it was trained with there, or give "
            "--new-head."
        )
