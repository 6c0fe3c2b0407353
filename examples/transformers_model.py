"""An unmodified transformers model in fp16, with weights on which plain autocast gives NaN.

It is a small wav2vec2 with random weights, so nothing is downloaded. For a real one, use
``Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", ctc_loss_reduction="sum")``.
"""

import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

from halfstep import Loss, Stepper


def make_model() -> Wav2Vec2ForCTC:
    """Make a small wav2vec2 with one layer whose activations overflow fp16."""
    torch.manual_seed(0)
    config = Wav2Vec2Config(
        hidden_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=128,
        conv_dim=(32,) * 7,
        num_conv_pos_embeddings=16,
        layerdrop=0.0,
        ctc_loss_reduction="sum",
    )
    model = Wav2Vec2ForCTC(config).train()
    # Activations like these arise in models that were pretrained in bf16 or fp32.
    loud = model.wav2vec2.encoder.layers[1].feed_forward
    loud.intermediate_dense.weight.data *= 3000
    loud.output_dense.weight.data *= 3000
    return model


def make_batch() -> dict[str, torch.Tensor]:
    """Make four clips of noise, with random labels."""
    return {"input_values": torch.randn(4, 16000), "labels": torch.randint(1, 32, (4, 8))}


def loss_fn(model, batch) -> Loss:
    """Give the summed CTC loss, and the number of labels."""
    return Loss(model(**batch).loss, (batch["labels"] >= 0).sum())


if __name__ == "__main__":
    model = make_model().to("cuda" if torch.cuda.is_available() else "cpu")
    stepper = Stepper(model, torch.optim.AdamW(model.parameters(), 1e-3), loss_fn, precision="fp16")
    batch = make_batch()
    for _ in range(10):
        report = stepper.step(batch)
        print(f"step {report.step}: loss {report.loss:.3f}")
    print("pinned:", *sorted(stepper.pinned))
