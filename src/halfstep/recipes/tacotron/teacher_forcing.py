"""Running a Tacotron on recorded mels: for its loss, for validation, and for a vocoder's data."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from halfstep.data.batching.plan import MicroBatcher
from halfstep.models.tacotron.synthesizer import Synthesizer, SynthesizerOutput
from halfstep.recipes.common.forced_mels import Prediction
from halfstep.recipes.tacotron.clips import Batch, Clips, collate
from halfstep.recipes.tacotron.fixed_shapes import FixedInputs
from halfstep.runtime import seeding, trees

Indices = NDArray[np.int64]

_BATCH_SECONDS = 100.0


def forward(model: Synthesizer, batch: Batch | FixedInputs) -> SynthesizerOutput:
    """Run the model on a batch, with each decoder step fed the recorded frame before it."""
    output: SynthesizerOutput = model(
        batch.text, batch.text_lengths, batch.mels, batch.lengths, batch.speakers
    )
    return output


def plan_batches(clips: Clips, size_factor: int = 1) -> list[Indices]:
    """Divide the clips into batches for inference, which do not depend on the processes."""
    batcher = MicroBatcher(_BATCH_SECONDS * size_factor)
    return batcher(np.arange(len(clips)), np.array(clips.seconds))


def run_batch(
    model: Synthesizer, clips: Clips, indices: Indices
) -> tuple[Batch, SynthesizerOutput]:
    """Load some clips onto the model's device and run it on them, the same way each time."""
    device = model.frames.weight.device
    batch = collate([clips[index] for index in indices], model.silence)
    batch = trees.map_tensors(lambda tensor: tensor.to(device), batch)
    with seeding.seeded(int(indices[0]), device):  # the prenet drops out in evaluation mode too
        return batch, forward(model, batch)


def predict_all(model: Synthesizer, clips: Clips) -> Iterator[Prediction]:
    """Predict the mels of every clip, in the order of the batches."""
    for indices in plan_batches(clips):
        batch, output = run_batch(model, clips, indices)
        padded_mels = output.mels.cpu()
        for index, frames, mels in zip(indices.tolist(), batch.lengths, padded_mels, strict=True):
            yield Prediction(
                number=index,
                utterance=clips.utterances[clips.rows[index]],
                mels=clips.description.from_model_scale(mels[:frames].numpy()),
            )
