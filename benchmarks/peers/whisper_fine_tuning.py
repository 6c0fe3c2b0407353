"""Fine-tune Whisper as its usual recipe for the Hugging Face Trainer does, and save the model.

Each clip is alone in its 30 s window, without timestamps. The corpus's capitals are lowered, which
the recipe does not do, since learning to write in capitals would only add to the damage.

Usage: whisper_fine_tuning.py MODEL CORPUS OUT
"""

import sys
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from halfstep.data import audio
from halfstep.data.corpus.layouts.splits import CorpusReader

IGNORED_LABEL = -100
SAMPLE_RATE = 16000
LEARNING_RATE = 3.75e-5
"""A fortieth of what the tiny model was pretrained with."""
EPOCHS = 1
BATCH_CLIPS = 8
MICRO_BATCH_CLIPS = 2


def read_examples(corpus: Path, processor) -> list[dict]:
    """Give the features and labels of the training split."""
    examples = []
    for utterance in CorpusReader().split([corpus], "train", or_all=False).utterances:
        samples = audio.resample(*audio.read(utterance.audio.path, 30), SAMPLE_RATE)
        features = processor.feature_extractor(samples, sampling_rate=SAMPLE_RATE)
        tokens = processor.tokenizer(utterance.text.lower()).input_ids
        # The model puts the start token back.
        examples.append({"mels": features.input_features[0], "labels": tokens[1:]})
    return examples


def collate(examples: list[dict]) -> dict:
    """Pad examples into the model's keyword arguments."""
    labels = [torch.tensor(example["labels"]) for example in examples]
    return {
        "input_features": torch.stack([torch.from_numpy(example["mels"]) for example in examples]),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }


def main() -> None:
    """Train, and save the model with its processor."""
    name, corpus, out = sys.argv[1:]
    processor = transformers.WhisperProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    arguments = transformers.Seq2SeqTrainingArguments(
        out,
        learning_rate=LEARNING_RATE,
        warmup_steps=10,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=MICRO_BATCH_CLIPS,
        gradient_accumulation_steps=BATCH_CLIPS // MICRO_BATCH_CLIPS,
        use_cpu=True,
        bf16=torch.cpu.get_capabilities().get("avx512_bf16", False),
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    examples = read_examples(Path(corpus), processor)
    transformers.Seq2SeqTrainer(model, arguments, collate, examples).train()
    for part in (model, processor, processor.feature_extractor):
        part.save_pretrained(out)


if __name__ == "__main__":
    main()
