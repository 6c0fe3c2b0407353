"""Compiled blocks on a GPU, tried as at the start of a long run. Being slower is no failure."""

import json

import pytest
from gpu_rig import TINY_LR_FACTOR
from workloads import recipe_stepper

from halfstep.runtime import fast_paths


@pytest.mark.parametrize("name", ["conformer", "wav2vec2", "whisper"])
def test_compiled_blocks_agree(cuda_rig, record_finding, name):
    recipe = cuda_rig.recipe(name)
    run = cuda_rig.folder / "run"
    with recipe_stepper(recipe, "auto", TINY_LR_FACTOR, run_dir=run) as stepper:
        loader = stepper.batches(recipe.data, batch_seconds=200, steps=10**7)
        for _ in range(8):
            stepper.step(*next(loader))

    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    messages = [e["message"] for e in events if fast_paths.COMPILED.name in e["message"]]
    if not messages:
        pytest.skip("the model offers none")
    verdict = messages[-1]
    record_finding(verdict)
    is_used = verdict.startswith("Using")
    is_only_slower = "times as fast" in verdict
    assert is_used or is_only_slower
