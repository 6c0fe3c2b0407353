"""Windows and macOS start workers by ``spawn``, and Python 3.14 on Linux by ``forkserver``."""

import multiprocessing
import subprocess
import sys

import pytest
from support import ROOT, assert_same_weights, finish, last_weights, start

from halfstep.recipes.registry import BUILT_IN, own_flags

SPAWNING = """
import multiprocessing, halfstep.cli.main
multiprocessing.set_start_method("spawn")
halfstep.cli.main.main()
"""

# A parent with a child that should die with it. Its argument says how it starts the child.
PARENT_AND_CHILD = """
import multiprocessing, subprocess, sys, time, types
from halfstep.runtime.system import signals

def child():
    if sys.argv[1] != "forkserver":
        signals.sys = types.SimpleNamespace(platform="darwin")
    signals.die_with_parent()
    print("ready", flush=True)
    time.sleep(90)
    print("orphaned", flush=True)

if __name__ == "__main__":
    if sys.argv[1] == "child":
        child()
    elif sys.argv[1] == "launcher":
        subprocess.run([sys.executable, __file__, "child"])
    else:
        multiprocessing.get_context(sys.argv[1]).Process(target=child).start()
"""


def model_flags(recipe, folder):
    """Return the flags that give the recipe a tiny model."""
    if "preset" in own_flags(recipe):
        return ["--preset=tiny"]
    from checkpoints import save_ctc, save_whisper

    pretrained = save_whisper(folder, 3) if recipe == "whisper" else save_ctc(folder)
    return ["--from", pretrained]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_spawned_worker_changes_no_bit(voices, tmp_path, recipe):
    if recipe == "conformer-mmi":
        pytest.importorskip("flashlight")
    command = ["-c", SPAWNING, "train", recipe, voices, "--steps=3", "--precision=fp32"]
    command += model_flags(recipe, tmp_path / "model")
    for workers in ("0", "1"):
        finish(start(*command, "--workers", workers, "--out", tmp_path / workers))
    assert_same_weights(last_weights(tmp_path / "1"), last_weights(tmp_path / "0"))


@pytest.mark.slow
def test_a_spawned_worker_finds_the_classes_of_a_recipe_file(tones, tmp_path):
    recipe = f"{ROOT / 'examples' / 'own_recipe.py'}:build"
    command = ["train", recipe, tones, "--steps=2", "--workers=1", "--out", tmp_path]
    finish(start("-c", SPAWNING, *command))
    assert (tmp_path / "checkpoints" / "step-00000002").is_dir()


@pytest.mark.parametrize("how", ["spawn", "forkserver", "launcher"])
def test_a_child_ends_with_its_parent_where_the_kernel_does_not_see_to_it(tmp_path, how):
    if how != "spawn" and "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("Windows has neither")
    script = tmp_path / "parent.py"
    script.write_text(PARENT_AND_CHILD)
    with subprocess.Popen([sys.executable, script, how], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip() == b"ready"
        parent.kill()
        assert parent.stdout.read() == b""  # the pipe ends when the child does
