"""Tiny models with random weights, saved as transformers saves real ones."""

import json
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]


def ctc_config(kind="wav2vec2", stable=False, **changes):
    sizes = {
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
    return transformers.AutoConfig.for_model(kind, **sizes | changes)


def save_ctc(folder, config=None, head=True):
    torch.manual_seed(0)
    config = config or ctc_config()
    kind = transformers.AutoModelForCTC if head else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    takes_mask = config.feat_extract_norm == "layer"
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=takes_mask).save_pretrained(folder)
    if head:
        (folder / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(LETTERS)}))
        transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return folder


def save_whisper(folder, seconds=30):
    """With a token for each byte, and two languages."""
    torch.manual_seed(0)
    names = "endoftext startoftranscript en zh de translate transcribe startofprev notimestamps"
    special = [f"<|{name}|>" for name in names.split()]
    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    end, start, english, _, german, translate, transcribe, _, plain = range(256, len(vocabulary))
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": special[1:]})
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids |= {"decoder_start_token_id": start, "begin_suppress_tokens": [vocabulary["Ġ"], end]}
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary), d_model=32, max_source_positions=50 * seconds, **sizes, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=448,
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe, "translate": translate},
        no_timestamps_token_id=plain,
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=seconds)):
        part.save_pretrained(folder)
    return folder
