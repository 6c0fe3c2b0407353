"""Tiny random transformers models with all their randomness on, data for them, and runs of them."""

import copy
import random

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 12


def wav2vec2(noisy=True, reduction="mean", **settings):
    """Make a CTC model. ``noisy`` turns on dropout, layerdrop and SpecAugment, which uses NumPy."""
    torch.manual_seed(0)
    rate = 0.2 if noisy else 0.0
    dropouts = ("hidden", "activation", "attention", "final", "feat_proj")
    config = transformers.Wav2Vec2Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8, 8),
        conv_stride=(5, 4),
        conv_kernel=(10, 4),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        ctc_loss_reduction=reduction,
        layerdrop=rate,
        mask_time_prob=rate,
        mask_time_length=2,
        **{f"{name}_dropout": rate for name in dropouts},
    )
    config.update(settings)
    return transformers.Wav2Vec2ForCTC(config)


def whisper(noisy=True):
    torch.manual_seed(0)
    rate = 0.2 if noisy else 0.0
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=16,
        encoder_layers=2,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        max_source_positions=20,
        max_target_positions=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        dropout=rate,
        encoder_layerdrop=rate,
        apply_spec_augment=noisy,
        mask_time_prob=rate,
        mask_time_length=2,
    )
    return transformers.WhisperForConditionalGeneration(config)


def clips(count=10, for_whisper=False, bad=()):
    """Make examples of different lengths. Those whose numbers are in ``bad`` hold a NaN."""
    generator = torch.Generator().manual_seed(1)
    examples = []
    for number in range(count):
        shape = (8, 40) if for_whisper else (600 + 60 * (number % 4),)
        audio = torch.randn(shape, generator=generator)
        if number in bad:
            audio.view(-1)[3] = torch.nan
        labels = torch.randint(3, VOCABULARY, (2 + number % 5,), generator=generator)
        key = "input_features" if for_whisper else "input_values"
        examples.append({key: audio, "labels": labels, "id": f"clip-{number}"})
    return examples


def collate(examples):
    labels = [example["labels"] for example in examples]
    batch = {"labels": pad_sequence(labels, batch_first=True, padding_value=-100)}
    if "input_features" in examples[0]:
        return batch | {"input_features": torch.stack([x["input_features"] for x in examples])}
    audio = [example["input_values"] for example in examples]
    masks = [torch.ones(len(one), dtype=torch.long) for one in audio]
    return batch | {
        "input_values": pad_sequence(audio, batch_first=True),
        "attention_mask": pad_sequence(masks, batch_first=True),
    }


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def weights(model):
    return copy.deepcopy(model.state_dict())


def run_out_of_memory_above(module, rows):
    """Make a module's forward pass fail as a full GPU does, on more rows than these."""

    def check(module, inputs, output):
        if len(output) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    module.register_forward_hook(check)


def overflow_fp16(model):
    """Make a wav2vec2's first feed-forward block overflow fp16, and leave its result as it is."""
    block = model.wav2vec2.encoder.layers[0].feed_forward
    with torch.no_grad():
        block.intermediate_dense.weight.mul_(2e6)
        block.output_dense.weight.div_(2e6)
    return model


def make_trainer(trainer_class, model, examples, folder, trainer_options=None, **settings):
    is_seq2seq = issubclass(trainer_class, transformers.Seq2SeqTrainer)
    prefix = "Seq2Seq" if is_seq2seq else ""
    defaults = {
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = getattr(transformers, f"{prefix}TrainingArguments")(
        output_dir=str(folder), **defaults | settings
    )
    return trainer_class(
        model=model,
        args=arguments,
        train_dataset=examples,
        eval_dataset=examples[:2],
        data_collator=collate,
        **trainer_options or {},
    )
