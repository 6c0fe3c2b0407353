"""Tiny transducers, sequence-to-sequence and speech language models, with their real processors.

Each has random weights, and is saved as transformers saves the published ones.
"""

import json
import string

import tokenizers
import torch
import transformers
from checkpoints import ctc_config
from tokenizers import decoders, pre_tokenizers, processors

SPACE = "\u2581"
LETTERS = [SPACE, *string.ascii_lowercase, "'"]
MERGES = [(SPACE, "t"), (SPACE, "f"), ("n", "e"), ("e", "e")]
BANDS = 16

CANARY_TOKENS = [
    "<unk>",
    "<|nospeech|>",
    "<pad>",
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|pnc|>",
    "<|nopnc|>",
    "<|startofcontext|>",
    "<|noitn|>",
    "<|notimestamp|>",
    "<|nodiarize|>",
    "<|emo:undefined|>",
    "<|en|>",
    "<|de|>",
]
CANARY_TEMPLATE = """<|startofcontext|><|startoftranscript|><|emo:undefined|>
{%- set request = messages[0].content[-1] -%}
<|{{ request.source_language }}|><|{{ request.target_language }}|>
{{- '<|pnc|>' if request.punctuation else '<|nopnc|>' -}}
<|noitn|><|notimestamp|><|nodiarize|>"""

QWEN_ROLES = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
QWEN_TEMPLATE = """{%- for message in messages -%}
{{- '<|im_start|>' ~ message.role ~ '\\n' -}}
{%- for part in message.content -%}
{{- part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>' -}}
{%- endfor -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' -}}"""


def subwords(first, last=()):
    """Make a BPE tokenizer as those from SentencePiece are, between some special tokens."""
    pieces = [*first, *LETTERS, *(left + right for left, right in MERGES)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens([*first, *last])
    return backend


def parakeet_encoder(**changes):
    """Give the settings of a tiny FastConformer, without dropout."""
    settings = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "subsampling_conv_channels": 16,
        "num_mel_bins": BANDS,
        "dropout": 0.0,
        "layerdrop": 0.0,
        "activation_dropout": 0.0,
        "attention_dropout": 0.0,
        "initializer_range": 0.15,
    }
    return settings | changes


def save(folder, model_class, config, processor, **generation):
    """Save a seeded model with its processor, and with these settings for ``generate``."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    if "text_decoder_lang_to_code_id" in generation:  # or else it is made anew when it is loaded
        model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _transducer_tokenizer():
    return transformers.ParakeetTokenizer(
        tokenizer_object=subwords(["<unk>", "<pad>"], last=["<blank>"]),
        unk_token="<unk>",
        pad_token="<pad>",
    )


def save_transducer(folder, durations=None, **changes):
    """Save a Parakeet RNN-T, or with ``durations`` a TDT. Its blank is its last token."""
    tokenizer = _transducer_tokenizer()
    extractor = transformers.ParakeetFeatureExtractor(feature_size=BANDS)
    processor = transformers.ParakeetProcessor(extractor, tokenizer)
    size = len(tokenizer)
    settings = {
        "vocab_size": size,
        "blank_token_id": size - 1,
        "pad_token_id": tokenizer.pad_token_id,
        "decoder_hidden_size": 32,
        "num_decoder_layers": 1,
        "encoder_config": parakeet_encoder(),
    }
    settings.update(changes)
    start = {"decoder_start_token_id": size - 1}
    if durations is None:
        config = transformers.ParakeetRNNTConfig(**settings)
        return save(folder, transformers.ParakeetForRNNT, config, processor, **start)
    config = transformers.ParakeetTDTConfig(durations=list(durations), **settings)
    not_tokens = list(range(size, size + len(durations)))
    return save(
        folder, transformers.ParakeetForTDT, config, processor, suppress_tokens=not_tokens, **start
    )


def _tokenizer_with_start():
    """Make one that starts a text with ``<s>``, does not end it, and has no token for padding."""
    backend = subwords(["<unk>", "<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.TokenizersBackend(tokenizer_object=backend)


def save_moonshine(folder, **changes):
    """Save a Moonshine, which takes the waveform."""
    tokenizer = _tokenizer_with_start()
    extractor = transformers.Wav2Vec2FeatureExtractor(
        do_normalize=False, return_attention_mask=True
    )
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "encoder_num_hidden_layers": 1,
        "decoder_num_hidden_layers": 1,
        "encoder_num_attention_heads": 2,
        "decoder_num_attention_heads": 2,
        "max_position_embeddings": 194,
        "pad_token_id": 2,
        "initializer_range": 0.1,
    }
    config = transformers.MoonshineConfig(**settings | changes)
    processor = transformers.Wav2Vec2Processor(extractor, tokenizer)
    return save(folder, transformers.MoonshineForConditionalGeneration, config, processor)


def _canary_tokenizer():
    return transformers.TokenizersBackend(
        tokenizer_object=subwords(CANARY_TOKENS),
        unk_token="<unk>",
        pad_token="<pad>",
        bos_token="<|startoftranscript|>",
        eos_token="<|endoftext|>",
    )


def save_canary(folder):
    """Save a Canary for English and German."""
    tokenizer = _canary_tokenizer()
    extractor = transformers.ParakeetFeatureExtractor(feature_size=BANDS)
    processor = transformers.CanaryProcessor(extractor, tokenizer, chat_template=CANARY_TEMPLATE)
    decoder = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,
    }
    config = transformers.CanaryConfig(
        encoder_config=parakeet_encoder(model_type="parakeet_encoder"),
        decoder_config=decoder,
        vocab_size=len(tokenizer),
    )
    return save(folder, transformers.CanaryForConditionalGeneration, config, processor)


def save_speech_to_text(folder):
    """Save a fairseq S2T, whose decoder starts from its end token and whose texts end with it."""
    import sentencepiece

    folder.mkdir(parents=True, exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase)]),
        model_prefix=folder / "pieces",
        model_type="char",
        minloglevel=2,
    )
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *LETTERS]
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    tokenizer = transformers.Speech2TextTokenizer(str(vocabulary), str(folder / "pieces.model"))
    extractor = transformers.Speech2TextFeatureExtractor(feature_size=BANDS, num_mel_bins=BANDS)
    config = transformers.Speech2TextConfig(
        vocab_size=len(pieces),
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        conv_channels=32,
        input_feat_per_channel=BANDS,
        dropout=0.0,
        init_std=0.1,
    )
    processor = transformers.Speech2TextProcessor(extractor, tokenizer)
    return save(folder, transformers.Speech2TextForConditionalGeneration, config, processor)


def save_qwen3_asr(folder):
    """Save a Qwen3-ASR with a token for each byte."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=QWEN_ROLES,
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<asr_text>"])
    extractor = transformers.Qwen3ASRFeatureExtractor(feature_size=BANDS)
    processor = transformers.Qwen3ASRProcessor(extractor, tokenizer, chat_template=QWEN_TEMPLATE)
    config = transformers.Qwen3ASRConfig(
        audio_config={
            "num_mel_bins": BANDS,
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 64,
            "d_model": 32,
            "output_dim": 48,
            "downsample_hidden_size": 8,
            "initializer_range": 0.3,  # or else the audio is lost beside the positions
        },
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 48,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 24,
            "initializer_range": 0.15,
        },
        audio_token_id=tokenizer.audio_token_id,
        pad_token_id=tokenizer.eos_token_id,
        eos_token_id=[tokenizer.pad_token_id, tokenizer.eos_token_id],
        initializer_range=0.15,
    )
    return save(folder, transformers.Qwen3ASRForConditionalGeneration, config, processor)


def save_nemotron(folder):
    """Save a Nemotron 3.5, a streaming RNN-T that is told its language."""
    tokenizer = _transducer_tokenizer()
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(feature_size=BANDS)
    config = transformers.Nemotron3_5AsrConfig(
        vocab_size=len(tokenizer),
        blank_token_id=len(tokenizer) - 1,
        pad_token_id=tokenizer.pad_token_id,
        decoder_hidden_size=32,
        encoder_config=parakeet_encoder(),
    )
    processor = transformers.Nemotron3_5AsrProcessor(extractor, tokenizer)
    return save(folder, transformers.Nemotron3_5AsrForRNNT, config, processor)


def save_cohere(folder):
    """Save a Cohere ASR, whose prompt its processor makes without a chat template."""
    tokenizer = _canary_tokenizer()
    extractor = transformers.CohereAsrFeatureExtractor(feature_size=BANDS)
    config = transformers.CohereAsrConfig(
        encoder_config=parakeet_encoder(model_type="parakeet_encoder"),
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    processor = transformers.CohereAsrProcessor(extractor, tokenizer)
    start = tokenizer.convert_tokens_to_ids(SPACE)
    model_class = transformers.CohereAsrForConditionalGeneration
    return save(folder, model_class, config, processor, decoder_start_token_id=start)


def save_moonshine_streaming(folder):
    """Save a streaming Moonshine, which takes whole frames of 80 samples."""
    tokenizer = _tokenizer_with_start()
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.MoonshineStreamingConfig(
        encoder_config=sizes | {"sliding_windows": ((16, 4),)}, vocab_size=len(tokenizer), **sizes
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(
        do_normalize=False, return_attention_mask=True
    )
    processor = transformers.MoonshineStreamingProcessor(extractor, tokenizer)
    return save(folder, transformers.MoonshineStreamingForConditionalGeneration, config, processor)


def save_encoder_decoder(folder):
    """Save a wav2vec2 with a BART decoder, which starts from its end token and then writes <s>."""
    tokenizer = _tokenizer_with_start()
    decoder = transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=64,
    )
    config = transformers.SpeechEncoderDecoderConfig.from_encoder_decoder_configs(
        ctc_config(stable=True), decoder, decoder_start_token_id=2, pad_token_id=0
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    processor = transformers.Wav2Vec2Processor(extractor, tokenizer)
    return save(folder, transformers.SpeechEncoderDecoderModel, config, processor)


def save_seamless(folder):
    """Save the half of a SeamlessM4T that goes from speech to text."""
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=subwords(["<pad>", "<unk>", "<s>", "</s>", "__eng__", "__deu__"]),
        eos_token="</s>",
    )
    config = transformers.SeamlessM4Tv2Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        decoder_layers=1,
        decoder_ffn_dim=64,
        decoder_attention_heads=2,
        speech_encoder_layers=1,
        speech_encoder_attention_heads=2,
        speech_encoder_intermediate_size=64,
    )
    extractor = transformers.SeamlessM4TFeatureExtractor()
    processor = transformers.SeamlessM4TProcessor(extractor, tokenizer)
    languages = {"text_decoder_lang_to_code_id": {"eng": 4, "deu": 5}}
    return save(folder, transformers.SeamlessM4Tv2ForSpeechToText, config, processor, **languages)


RELATIVES = {
    "nemotron": save_nemotron,
    "cohere": save_cohere,
    "moonshine-streaming": save_moonshine_streaming,
    "encoder-decoder": save_encoder_decoder,
    "seamless": save_seamless,
}
