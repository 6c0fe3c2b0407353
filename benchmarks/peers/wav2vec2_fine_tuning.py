"""Fine-tune wav2vec2 as transformers' example for CTC does, scaled to an hour of speech.

As there, the feature encoder is frozen, batches are grouped by length, there is no layerdrop, and
the learning rate warms up and decays linearly. The batches are a quarter as large, the trained
head is kept, and gradient checkpointing is off, all of which are in the peer's favour.
"""

from functools import partial

import own_recipe
import torch
import transformers
from own_recipe import IGNORED_LABEL, SAMPLE_RATE, Clip
from torch.nn.utils.rnn import pad_sequence

MODEL = "facebook/wav2vec2-base-960h"
LEARNING_RATE = 3e-4
BATCH_CLIPS = 8
WARM_UP_SHARE = 0.1
VALIDATIONS = 4


def examples_of(clips: list[Clip], processor) -> list[dict]:
    """Give the clips' normalised samples and labels."""
    examples = []
    for clip in clips:
        inputs = processor.feature_extractor(clip.samples, sampling_rate=SAMPLE_RATE)
        labels = processor.tokenizer(clip.text.upper()).input_ids
        examples.append({"input_values": inputs.input_values[0], "labels": labels})
    return examples


def collate(examples: list[dict]) -> dict:
    """Pad examples into the model's keyword arguments."""
    pad = partial(pad_sequence, batch_first=True)
    labels = [torch.tensor(example["labels"]) for example in examples]
    return {
        "input_values": pad([torch.from_numpy(example["input_values"]) for example in examples]),
        "labels": pad(labels, padding_value=IGNORED_LABEL),
    }


def main() -> None:
    """Train, and save the model."""
    flags = own_recipe.parse_arguments(__doc__, lr=LEARNING_RATE, epochs=1)
    processor = transformers.Wav2Vec2Processor.from_pretrained(MODEL)
    model = transformers.AutoModelForCTC.from_pretrained(
        MODEL, layerdrop=0.0, ctc_loss_reduction="mean"
    )
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.base_model.masked_spec_embed)  # which the checkpoint lacks

    def score(output) -> dict[str, float]:
        for tokens in (output.predictions, output.label_ids):
            tokens[tokens == IGNORED_LABEL] = processor.tokenizer.pad_token_id
        references = processor.tokenizer.batch_decode(output.label_ids, group_tokens=False)
        texts = processor.tokenizer.batch_decode(output.predictions)
        return {"wer": own_recipe.log_wer(flags.out, references, texts)}

    arguments = transformers.TrainingArguments(
        flags.out,
        learning_rate=flags.lr,
        warmup_steps=WARM_UP_SHARE,
        num_train_epochs=flags.epochs,
        per_device_train_batch_size=BATCH_CLIPS,
        train_sampling_strategy="group_by_length",
        eval_strategy="steps" if flags.valid else "no",
        eval_steps=1 / VALIDATIONS,
        per_device_eval_batch_size=1,  # this model is less accurate on padded audio
        use_cpu=True,
        bf16=own_recipe.has_bf16(),
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=examples_of(own_recipe.read_clips(flags.data), processor),
        eval_dataset=examples_of(own_recipe.read_clips(flags.valid), processor),
        processing_class=processor.feature_extractor,
        compute_metrics=score,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
