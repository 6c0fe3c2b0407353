"""Loading a Whisper checkpoint's feature extractor and tokenizer, which it often lacks."""

from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor, HfTokenizer
from halfstep.recipes.whisper.clips import InputFormat
from halfstep.runtime.errors import UsageError

_POSITIONS_PER_SECOND = 50
_PUBLISHED_TOKENIZERS = {
    51864: "openai/whisper-tiny.en",
    51865: "openai/whisper-tiny",
    51866: "openai/whisper-large-v3",
}
"""OpenAI's models have three tokenizers among them, which differ in size."""


def load_input_format(name: str) -> InputFormat:
    """Load the feature extractor and tokenizer of a transformers folder or a model on the hub."""
    config = hf_checkpoints.load_config(name)
    extractor = _load_extractor(name, config)
    tokenizer = _load_tokenizer(name, config)
    added_tokens = tokenizer.get_added_vocab()
    # Older tokenizers do not list the timestamps, which always follow this token.
    first_timestamp = added_tokens.get("<|notimestamps|>", config.vocab_size) + 1
    timestamps = range(first_timestamp, config.vocab_size)
    spans_the_window = len(timestamps) > config.max_source_positions
    return InputFormat(
        extractor,
        tokenizer,
        max_tokens=config.max_target_positions,
        timestamps=timestamps if spans_the_window else range(0),
        no_speech_token=added_tokens.get("<|nospeech|>", added_tokens.get("<|nocaptions|>")),
        previous_text_token=added_tokens.get("<|startofprev|>"),
    )


def _load_extractor(name: str, config: HfConfig) -> HfExtractor:
    """Load the feature extractor, or make it from the config, which has all that varies."""
    extractor_class = hugging_face.import_transformers().WhisperFeatureExtractor
    extractor = hf_checkpoints.find_extractor(name, extractor_class)
    if extractor is None:
        seconds = config.max_source_positions // _POSITIONS_PER_SECOND
        return extractor_class(feature_size=config.num_mel_bins, chunk_length=seconds)
    if extractor.feature_size != config.num_mel_bins:
        raise UsageError(
            f"{name} takes {config.num_mel_bins} mel bands, but its feature extractor gives "
            f"{extractor.feature_size}. Save the processor of the model that it was trained from."
        )
    return extractor


def _load_tokenizer(name: str, config: HfConfig) -> HfTokenizer:
    def load(place: str) -> HfTokenizer | None:
        if not hf_checkpoints.has_file(place, "tokenizer.json", "vocab.json"):
            return None  # transformers would make an empty one
        return hugging_face.import_transformers().WhisperTokenizer.from_pretrained(place)

    published = _PUBLISHED_TOKENIZERS.get(config.vocab_size)
    tokenizer = hf_checkpoints.find_part(name, "tokenizer", load, [published] if published else [])
    if tokenizer is None:
        raise UsageError(
            f"{name} has no tokenizer. Save that of the model that it was trained from beside it: "
            "WhisperProcessor.from_pretrained(model).save_pretrained(folder)."
        )
    return tokenizer
