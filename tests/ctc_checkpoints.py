"""Tiny CTC models beyond wav2vec2, with random weights, saved as the published ones are."""

import json
import string

import torch
import transformers
from checkpoints import LETTERS, ctc_config, save_ctc
from family_checkpoints import BANDS, SPACE, parakeet_encoder, save, subwords
from safetensors.torch import save_file

SPECIAL_TOKENS = LETTERS[:5]
MMS_ALPHABETS = {
    "eng": string.ascii_lowercase,
    "tur": string.ascii_lowercase + "çğöşü",
    "cmn-script_simplified": "一二",
    "cmn-script_traditional": "壹貳",
}


def parakeet_processor(bands=BANDS):
    """Make a processor whose tokenizer has the blank as its last token."""
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=subwords(["<unk>"], last=["<pad>"]), unk_token="<unk>", pad_token="<pad>"
    )
    extractor = transformers.ParakeetFeatureExtractor(feature_size=bands)
    return transformers.ParakeetProcessor(extractor, tokenizer)


def save_parakeet(folder, **encoder):
    """Save a Parakeet with a CTC head over subwords."""
    processor = parakeet_processor()
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(processor.tokenizer),
        pad_token_id=processor.tokenizer.pad_token_id,
        encoder_config=parakeet_encoder(**encoder),
    )
    return save(folder, transformers.ParakeetForCTC, config, processor)


def full_size_parakeet():
    """Give the config and a processor of a model as large as ``nvidia/parakeet-ctc-0.6b``."""
    processor = parakeet_processor(bands=80)
    blank = processor.tokenizer.pad_token_id
    return transformers.ParakeetCTCConfig(vocab_size=1025, pad_token_id=blank), processor


def save_w2v_bert(folder):
    """Save a w2v-BERT that is only pretrained: no head, no tokenizer, no size of a vocabulary."""
    torch.manual_seed(0)
    config = transformers.Wav2Vec2BertConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        conv_depthwise_kernel_size=7,
        vocab_size=None,
    )
    transformers.Wav2Vec2BertModel(config).save_pretrained(folder)
    transformers.SeamlessM4TFeatureExtractor(padding_value=1.0).save_pretrained(folder)
    return folder


def save_mms(folder):
    """Save an MMS with adapters, a head and a vocabulary for each language. English is loaded."""
    vocabularies = {
        language: {token: number for number, token in enumerate([*SPECIAL_TOKENS, *letters])}
        for language, letters in MMS_ALPHABETS.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (language, vocabulary) in enumerate(vocabularies.items()):
        torch.manual_seed(seed)
        config = ctc_config(
            stable=True,
            adapter_attn_dim=16,
            vocab_size=len(vocabulary),
            # Long kernels tell tones apart even with random weights, which stay frozen.
            conv_dim=(32,) * 4,
            conv_kernel=(40, 8, 4, 4),
            conv_stride=(20, 4, 4, 2),
            **{f"{part}_dropout": 0.0 for part in ("hidden", "attention", "activation", "final")},
        )
        model = transformers.Wav2Vec2ForCTC(config)
        own = {name: weight.detach() for name, weight in model._get_adapters().items()}
        save_file(own, folder / f"adapter.{language}.safetensors")
        if language == "eng":
            model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabularies))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), target_lang="eng")
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    return folder


def _save_relative(kind, **changes):
    return lambda folder: save_ctc(folder, ctc_config(kind, stable=True, **changes))


def _save_lasr(folder):
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<s>", "<unk>", SPACE, *"adefimors"]]
    tokenizer = transformers.LasrTokenizer(vocab=pieces, extra_ids=0)
    extractor = transformers.LasrFeatureExtractor(feature_size=BANDS)
    encoder = parakeet_encoder(conv_kernel_size=4)
    config = transformers.LasrCTCConfig(vocab_size=len(pieces), encoder_config=encoder)
    processor = transformers.LasrProcessor(extractor, tokenizer)
    return save(folder, transformers.LasrForCTC, config, processor)


def _save_omnilingual(folder):
    tokenizer = parakeet_processor().tokenizer
    encoder = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "conv_dim": (12,) * 7,
    }
    config = transformers.OmniASRCTCConfig(
        vocab_size=len(tokenizer), blank_token_id=tokenizer.pad_token_id, audio_config=encoder
    )
    processor = transformers.OmniASRCTCProcessor(transformers.OmniASRFeatureExtractor(), tokenizer)
    return save(folder, transformers.OmniASRForCTC, config, processor)


OTHER_FAMILIES = {
    "data2vec-audio": _save_relative("data2vec-audio", num_conv_pos_embeddings=2),
    "lasr_ctc": _save_lasr,
    "omniasr_ctc": _save_omnilingual,
    "sew": _save_relative("sew", conv_kernel=(10, 3, 3, 3, 3, 2, 2), conv_stride=(5, *[2] * 6)),
    "wav2vec2-conformer": _save_relative("wav2vec2-conformer"),
    "wavlm": _save_relative("wavlm"),
}
"""The function that saves each, by its ``model_type``."""
