"""Fine-tune whisper-tiny as its usual recipe for the Hugging Face Trainer does, and save the model.

Each clip is alone in its 30 s window, without timestamps. The corpus's capitals are lowered, which
the recipe does not do, since learning to write in capitals would only add to the damage.
"""

import own_recipe
import torch
import transformers
from own_recipe import IGNORED_LABEL, SAMPLE_RATE, Clip
from torch.nn.utils.rnn import pad_sequence

MODEL = "openai/whisper-tiny"
LEARNING_RATE = 3.75e-5
"""A fortieth of what the tiny model was pretrained with."""
BATCH_CLIPS = 8
MICRO_BATCH_CLIPS = 2
VALIDATIONS = 4
MAX_TOKENS = 48
"""Speechocean's texts have up to ten words. A decoder in a loop would cost the peer time."""


def examples_of(clips: list[Clip], processor) -> list[dict]:
    """Give the clips' features and labels."""
    examples = []
    for clip in clips:
        features = processor.feature_extractor(clip.samples, sampling_rate=SAMPLE_RATE)
        tokens = processor.tokenizer(clip.text.lower()).input_ids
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
    flags = own_recipe.parse_arguments(__doc__, lr=LEARNING_RATE, epochs=1)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    valid = own_recipe.read_clips(flags.valid)

    def score(output) -> dict[str, float]:
        tokens = output.predictions
        tokens[tokens == IGNORED_LABEL] = processor.tokenizer.pad_token_id
        texts = processor.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return {"wer": own_recipe.log_wer(flags.out, [clip.text for clip in valid], texts)}

    arguments = transformers.Seq2SeqTrainingArguments(
        flags.out,
        learning_rate=flags.lr,
        warmup_steps=10,
        num_train_epochs=flags.epochs,
        per_device_train_batch_size=MICRO_BATCH_CLIPS,
        gradient_accumulation_steps=BATCH_CLIPS // MICRO_BATCH_CLIPS,
        eval_strategy="steps" if valid else "no",
        eval_steps=1 / VALIDATIONS,
        predict_with_generate=True,
        generation_max_length=MAX_TOKENS,
        use_cpu=True,
        bf16=own_recipe.has_bf16(),
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Seq2SeqTrainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=examples_of(own_recipe.read_clips(flags.data), processor),
        eval_dataset=examples_of(valid, processor),
        compute_metrics=score,
    )
    trainer.train()
    for part in (model, processor, processor.feature_extractor):
        part.save_pretrained(flags.out)


if __name__ == "__main__":
    main()
