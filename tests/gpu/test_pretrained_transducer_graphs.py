"""A transformers transducer's pass is one CUDA graph for each shape."""

import pytest
from family_checkpoints import save_transducer
from support import needs_triton
from test_replay_on_another_batch import (
    check_replay,
    coarse_shapes,  # noqa: F401
    two_batches_of_one_shape,
)
from workloads import build_recipe

from halfstep.engine.step.runner import Runner


@needs_triton
@pytest.mark.slow
@pytest.mark.usefixtures("coarse_shapes")
def test_a_replay_on_another_batch_is_the_reference(fake_gpu, voices, tmp_path):
    start = save_transducer(tmp_path, durations=(0, 1, 2))
    recipe = build_recipe("pretrained", data=(voices,), device="cuda", start_from=start)
    runner = Runner(recipe.model, recipe.optimizer, recipe.loss, fixed_shapes=recipe.fixed_shapes)
    check_replay(fake_gpu, runner, *two_batches_of_one_shape(recipe))
