"""A Whisper's feature extractor and tokenizer, which its checkpoint often lacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor, HfTokenizer
from halfstep.recipes.whisper.features import LogMel
from halfstep.recipes.whisper.prompt import MAX_PROMPT_TOKENS
from halfstep.runtime.errors import UsageError

POSITIONS_PER_SECOND = 50
"""Of the encoder's output. There is a timestamp token for each."""

_PUBLISHED_TOKENIZERS = {
    51864: "openai/whisper-tiny.en",
    51865: "openai/whisper-tiny",
    51866: "openai/whisper-large-v3",
}
"""OpenAI's models have three tokenizers among them, which differ in size."""


@dataclass(frozen=True)
class InputFormat:
    """What a checkpoint expects of its audio and its text."""

    extractor: HfExtractor
    tokenizer: HfTokenizer
    max_tokens: int
    """The most that the decoder takes, with the prompt."""
    timestamps: range = range(0)
    """Their tokens. A vocabulary that is not OpenAI's may lack them, and the next two."""
    no_speech_token: int | None = None
    previous_text_token: int | None = None

    @property
    def log_mel(self) -> LogMel:
        """The features. The window is 30 s in the published models."""
        return LogMel(
            sample_rate=self.extractor.sampling_rate,
            fft_size=self.extractor.n_fft,
            hop=self.extractor.hop_length,
            bands=self.extractor.feature_size,
            window_frames=self.extractor.nb_max_frames,
        )

    def encode(self, text: str) -> list[int]:
        """Tokenize a text as Whisper writes it: after a space, and with the end token."""
        if not text:
            # Decoding forbids the end token at the start too, but not a timestamp.
            return [*self.timestamps[:1], self.tokenizer.eos_token_id]
        tokens = self.tokenize(f" {text}")
        if self.tokenizer.decode(tokens[:1]) == " ":  # decoding forbids a bare space at the start
            tokens = self.tokenize(text)
        return [*tokens, self.tokenizer.eos_token_id]

    def holds(self, text: str) -> bool:
        """Tell whether the decoder has room for a text after the prompt."""
        return MAX_PROMPT_TOKENS + len(self.encode(text)) <= self.max_tokens

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a text as it is."""
        tokens: list[int] = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True
        )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Invert ``tokenize``."""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def timestamp(self, seconds: float) -> int:
        """Give the token of a time, which is kept within the window."""
        seconds = min(seconds, self.extractor.chunk_length)
        return self.timestamps[round(seconds * POSITIONS_PER_SECOND)]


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
        seconds = config.max_source_positions // POSITIONS_PER_SECOND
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
