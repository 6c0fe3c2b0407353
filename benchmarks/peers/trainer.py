"""The Hugging Face Trainer on wav2vec2 or Whisper, with its features ready in memory.

``Trainer`` has length-sorted batches and its fastest precision. ``Trainer/defaults`` has the random
batches and the fp32 that its arguments default to. wav2vec2's front end is frozen in both.
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
import transformers
from serving import (
    DEVICE,
    NAME,
    Batch,
    autocast,
    candidate_precisions,
    fastest_precision,
    read_batches,
    report_epoch,
)
from torch.nn.utils.rnn import pad_sequence

IGNORED_LABEL = -100


def load_model(name: str) -> torch.nn.Module:
    """Load Whisper or a CTC model on the device, ready for fine-tuning."""
    if transformers.AutoConfig.from_pretrained(name).model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE).train()
    model = transformers.AutoModelForCTC.from_pretrained(name).to(DEVICE).train()
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.base_model.masked_spec_embed)  # which the checkpoint lacks
    return model


def extract_examples(batches: list[Batch], extractor) -> list[dict]:
    """Split the padded batches into examples on the host, each with its features and labels."""
    examples = []
    for batch in batches:
        for wave, length, labels, label_length in zip(*batch, strict=True):
            features = extractor(wave[:length].cpu().numpy(), sampling_rate=16000)
            examples.append({"audio": features, "labels": labels[:label_length].cpu()})
    return examples


def collate(examples: list[dict], input_name: str) -> dict:
    """Pad examples into the model's keyword arguments."""
    inputs = [torch.tensor(np.asarray(example["audio"][input_name][0])) for example in examples]
    labels = [example["labels"] for example in examples]
    return {
        input_name: pad_sequence(inputs, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }


class EpochsOnRequest(transformers.TrainerCallback):
    """Holds each epoch back until the race asks for it, and reports its time."""

    def __init__(self, model: torch.nn.Module, precision: str) -> None:
        self.model = model
        self.precision = precision

    def on_epoch_begin(self, *_, **__) -> None:
        """Wait for a line on standard input, and end the process if there is no more."""
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def on_epoch_end(self, *_, **__) -> None:
        """Answer with the epoch's seconds."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        report_epoch(self.model, self.precision, time.perf_counter() - self.start)


class InOrderTrainer(transformers.Trainer):
    """Takes the examples in their given order, which is by length."""

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def main() -> None:
    """Train an epoch for each line on standard input."""
    sys.stdout = sys.stderr  # the real one carries only answers to the race
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    batches, settings = read_batches("waves", "lengths", "labels", "label_lengths")
    batch_size = len(batches[0][0])
    model = load_model(str(settings["model"]))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(str(settings["model"]))
    examples = extract_examples(batches, extractor)
    collator = partial(collate, input_name=extractor.model_input_names[0])

    def one_pass(precision: str) -> None:
        batch = {name: x.to(DEVICE) for name, x in collator(examples[:batch_size]).items()}
        with autocast(precision):
            loss = model(**batch).loss
        loss.backward()
        model.zero_grad()

    is_tuned = "/" not in NAME
    torch.backends.cuda.matmul.allow_tf32 = is_tuned and DEVICE == "cuda"
    precision = fastest_precision(one_pass, candidate_precisions()) if is_tuned else "fp32"
    trainer_class = InOrderTrainer if is_tuned else transformers.Trainer
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1000,
            use_cpu=DEVICE == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
        )
        trainer = trainer_class(
            model,
            arguments,
            data_collator=collator,
            train_dataset=examples,
            callbacks=[EpochsOnRequest(model, precision)],
        )
        trainer.train()


if __name__ == "__main__":
    main()
