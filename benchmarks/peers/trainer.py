"""The Hugging Face Trainer on wav2vec2 or Whisper, with its features ready in memory.

``Trainer`` has length-sorted batches that are already padded, and its fastest precision.
``Trainer/defaults`` has the random batches and the fp32 that its arguments default to. wav2vec2's
front end is frozen in both.
"""

import tempfile
import time
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import protocol
import torch
import torch.nn.functional as F
import transformers
from serving import (
    DEVICE,
    NAME,
    WORK_FILE,
    Batch,
    fastest_precision,
    plain_loop,
    read_batches,
    report_epoch,
    report_start,
)
from torch.nn.utils.rnn import pad_sequence

IGNORED_LABEL = -100
GPU_TOKEN_MULTIPLE = 32
"""cuDNN takes seconds to plan attention for each length of Whisper's labels."""


def load_model(name: str) -> torch.nn.Module:
    """Load Whisper or a CTC model on the device, ready for fine-tuning."""
    if transformers.AutoConfig.from_pretrained(name).model_type == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE).train()
    model = transformers.AutoModelForCTC.from_pretrained(name).to(DEVICE).train()
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.base_model.masked_spec_embed)  # which the checkpoint lacks
    return model


def prompt_of(model: torch.nn.Module) -> list[int]:
    """Give the tokens before Whisper's labels, but for the first, which the model adds."""
    if model.config.model_type != "whisper":
        return []
    config = model.generation_config
    language = config.lang_to_id["<|en|>"]
    return [language, config.task_to_id["transcribe"], config.no_timestamps_token_id]


def extract_examples(batch: Batch, extractor, prompt: list[int]) -> list[dict]:
    """Split a padded batch into examples on the host, each with its features and labels."""
    examples = []
    for wave, length, labels, label_length in zip(*(x.cpu() for x in batch), strict=True):
        features = extractor(wave[:length].numpy(), sampling_rate=16000)
        tokens = torch.tensor([*prompt, *labels[:label_length].tolist()])
        examples.append({"audio": features, "labels": tokens})
    return examples


def collate(examples: list[dict], input_name: str) -> dict:
    """Pad examples into the model's keyword arguments."""
    inputs = [torch.tensor(np.asarray(example["audio"][input_name][0])) for example in examples]
    labels = [example["labels"] for example in examples]
    labels = pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL)
    if DEVICE == "cuda" and input_name == "input_features":
        labels = F.pad(labels, (0, -labels.shape[1] % GPU_TOKEN_MULTIPLE), value=IGNORED_LABEL)
    return {input_name: pad_sequence(inputs, batch_first=True), "labels": labels}


class EpochsOnRequest(transformers.TrainerCallback):
    """Holds each epoch back until the race asks for it, and reports its time."""

    def __init__(self, model: torch.nn.Module, precision: str) -> None:
        self.model = model
        self.precision = precision

    def on_epoch_begin(self, *_, **__) -> None:
        """Wait for a request."""
        protocol.next_request()
        self.start = time.perf_counter()

    def on_epoch_end(self, *_, **__) -> None:
        """Answer with the epoch's seconds."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        report_epoch(self.model, self.precision, time.perf_counter() - self.start)


class InOrderTrainer(transformers.Trainer):
    """Takes its data in the given order."""

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def choose_precision(model: torch.nn.Module, batch: dict) -> str:
    """Time whole steps, since fp16's loss scaling costs time in the update."""
    on_device = {name: x.to(DEVICE) for name, x in batch.items()}
    train = plain_loop(model, lambda model, inputs: model(**inputs).loss, clip_norm=1.0)
    return fastest_precision(partial(train, [[on_device]]))


def main() -> None:
    """Train an epoch for each request."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    batches, settings = read_batches("waves", "lengths", "labels", "label_lengths")
    model = load_model(str(settings["model"]))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(str(settings["model"]))
    batches = [extract_examples(batch, extractor, prompt_of(model)) for batch in batches]
    collator = partial(collate, input_name=extractor.model_input_names[0])

    if NAME.endswith("/defaults"):
        trainer_class = transformers.Trainer
        precision = "fp32"
        dataset = [example for batch in batches for example in batch]
        tuning = {"per_device_train_batch_size": len(batches[0])}
    else:
        trainer_class = InOrderTrainer
        dataset = [collator(batch) for batch in batches]  # each item is a whole batch
        if DEVICE == "cuda":
            dataset = [{name: x.pin_memory() for name, x in batch.items()} for batch in dataset]
        collator = itemgetter(0)
        precision = choose_precision(model, dataset[len(dataset) // 2])
        tuning = {
            "per_device_train_batch_size": 1,
            "optim": "adamw_torch_fused",
            "bf16": precision == "bf16",
            "fp16": precision == "fp16",
            # These two spare it a wait for the device in each step.
            "logging_nan_inf_filter": False,
            "accelerator_config": {"non_blocking": DEVICE == "cuda"},
        }
    report_start()

    with tempfile.TemporaryDirectory(dir=Path(WORK_FILE).parent) as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1000,
            use_cpu=DEVICE == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **tuning,
        )
        trainer = trainer_class(
            model,
            arguments,
            data_collator=collator,
            train_dataset=dataset,
            callbacks=[EpochsOnRequest(model, precision)],
        )
        trainer.train()


if __name__ == "__main__":
    main()
