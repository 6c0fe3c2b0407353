"""Tiny models with random weights, saved as transformers saves real ones."""

import json
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]

WHISPER_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|zh|>",
    "<|de|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|startofprev|>",
    "<|notimestamps|>",
]
WHISPER_TOKENS = [*sorted(ByteLevel.alphabet()), *WHISPER_SPECIAL_TOKENS]
WHISPER_VOCABULARY = {token: number for number, token in enumerate(WHISPER_TOKENS)}


def ctc_config(kind="wav2vec2", stable=False, **changes):
    """Give a tiny config. ``stable`` has the layer norms of the large published models."""
    settings = {
        "vocab_size": len(LETTERS),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "conv_dim": (12,) * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 4,
        "feat_extract_norm": "layer" if stable else "group",
        "do_stable_layer_norm": stable,
        "conv_bias": stable,
        "initializer_range": 0.15,
    }
    settings.update(changes)
    return transformers.AutoConfig.for_model(kind, **settings)


def save_ctc(folder, config=None, head=True):
    """Save a wav2vec2 or a relative. Without ``head``, it is like one that is only pretrained."""
    torch.manual_seed(0)
    config = config or ctc_config()
    model_class = transformers.AutoModelForCTC if head else transformers.AutoModel
    model_class.from_config(config).save_pretrained(folder)
    takes_mask = config.feat_extract_norm == "layer"
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=takes_mask).save_pretrained(folder)
    if head:
        vocabulary = folder / "vocab.json"
        vocabulary.write_text(json.dumps({token: number for number, token in enumerate(LETTERS)}))
        transformers.Wav2Vec2CTCTokenizer(str(vocabulary)).save_pretrained(folder)
    return folder


def save_whisper(folder, seconds=30, merges=(), tokens=0, timed=False, **sizes):
    """Save a Whisper with a window of ``seconds``, a token for each byte, and two languages.

    It also has a token for each of BPE's ``merges``, and unused ones up to ``tokens`` in all.
    With ``timed`` it has the tokens for no speech and for timestamps, as OpenAI's have.
    """
    torch.manual_seed(0)
    added = [left + right for left, right in merges]
    added += [f"unused{number}" for number in range(tokens - len(added) - len(WHISPER_TOKENS))]
    special = list(WHISPER_SPECIAL_TOKENS)
    timestamps = []
    if timed:
        special.insert(-1, "<|nospeech|>")
        timestamps = [f"<|{step / 50:.2f}|>" for step in range(50 * seconds + 1)]
    names = [*sorted(ByteLevel.alphabet()), *added, *special, *timestamps]
    vocabulary = {token: number for number, token in enumerate(names)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=list(merges))
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})

    end = vocabulary["<|endoftext|>"]
    space = vocabulary["Ġ"]
    token_ids = {
        "bos_token_id": end,
        "eos_token_id": end,
        "pad_token_id": end,
        "decoder_start_token_id": vocabulary["<|startoftranscript|>"],
        "begin_suppress_tokens": [space, end],
    }
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=32,
        max_source_positions=50 * seconds,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=48,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=48,
        **token_ids,
    )
    config.update(sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **token_ids,
        max_length=448,
        is_multilingual=True,
        lang_to_id={name: vocabulary[name] for name in ("<|en|>", "<|de|>")},
        task_to_id={task: vocabulary[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=vocabulary["<|notimestamps|>"],
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    return folder
