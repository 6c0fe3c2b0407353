"""Each stage of VITS on the fake GPU, recorded on one batch and replayed on another."""

import pytest
import torch
from graphed_runs import assert_same_state, make_stepper, state_of
from support import needs_triton
from vits_cases import MELS, clip_of, optimizers_of, voice_of

from halfstep.recipes.vits import losses
from halfstep.recipes.vits.batches import collate, fix_shapes
from halfstep.recipes.vits.stages import Stage
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.kernels import TRITON

EAGER = [FIXED_SHAPES.name, TRITON.name]
GRAPHED = [*EAGER, GRAPHS.name]


@needs_triton
@pytest.mark.slow
def test_graphs_give_the_bits_of_eager_steps_in_every_stage(fake_gpu):
    batches = [
        collate([clip_of(frames, symbols), clip_of(8, 3)], MELS)
        for frames, symbols in [(9, 4), (12, 6)]
    ]
    states = []
    for paths in (EAGER, GRAPHED):
        stepper = make_stepper(
            paths,
            model=lambda: voice_of("a", "b")[1],
            loss_fn=losses.LOSSES,
            optimizer=optimizers_of,
            fixed_shapes=fix_shapes,
        )
        for stage in Stage:
            stepper._run.runner.model.set_stage(stage)
            for number, batch in enumerate(batches):
                captures = fake_gpu.captures
                report = stepper.step(batch)
                assert report.applied
                assert not report.events
                assert (fake_gpu.captures > captures) == (paths == GRAPHED and number == 0)
        states.append(state_of(stepper))
    assert_same_state(*states)
    assert all(torch.isfinite(tensor).all() for tensor in states[0])
