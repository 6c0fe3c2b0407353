"""The Hugging Face Trainer on wav2vec2 or Whisper, with its features ready in memory.

``Trainer`` has length-sorted batches and its fastest precision. ``Trainer/defaults`` has the random
batches and the fp32 that its arguments default to. wav2vec2's front end is frozen in both.
"""

import sys
import tempfile
import time

import numpy as np
import torch
import transformers
from serving import DEVICE, HALF, NAME, answer, candidates, fastest, read_batches
from torch.nn.utils.rnn import pad_sequence

sys.stdout = sys.stderr
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
batches, facts = read_batches("waves", "lengths", "labels", "label_lengths")
name, is_tuned = str(facts["model"]), "/" not in NAME
is_whisper = transformers.AutoConfig.from_pretrained(name).model_type == "whisper"
kind = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
model = kind.from_pretrained(name).to(DEVICE).train()
extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
if not is_whisper:
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.base_model.masked_spec_embed)  # which the checkpoint lacks

examples = [
    {
        "audio": extractor(wave[:length].cpu().numpy(), sampling_rate=16000),
        "labels": labels[:count].cpu(),
    }
    for batch in batches
    for wave, length, labels, count in zip(*batch, strict=True)
]


def collate(some: list[dict]) -> dict:
    [key] = extractor.model_input_names[:1]
    inputs = [torch.tensor(np.asarray(example["audio"][key][0])) for example in some]
    labels = [example["labels"] for example in some]
    return {key: pad_sequence(inputs, True), "labels": pad_sequence(labels, True, -100)}


def one_pass(precision: str) -> None:
    batch = {k: v.to(DEVICE) for k, v in collate(examples[: len(batches[0][0])]).items()}
    with torch.autocast(DEVICE, HALF.get(precision), precision in HALF):
        loss = model(**batch).loss
    loss.backward()
    model.zero_grad()


class Turns(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def on_epoch_end(self, *_, **__) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        answer(model, precision, time.perf_counter() - self.start)


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(examples)


torch.backends.cuda.matmul.allow_tf32 = is_tuned and DEVICE == "cuda"
precision = fastest(one_pass, candidates()) if is_tuned else "fp32"
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=len(batches[0][0]),
        num_train_epochs=1000,
        use_cpu=DEVICE == "cpu",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{half: precision == half for half in HALF},
    )
    trainer = InOrder if is_tuned else transformers.Trainer
    trainer(model, arguments, collate, examples, callbacks=[Turns()]).train()
