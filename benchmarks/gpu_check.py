"""``make gpu-check``: every check and benchmark that needs CUDA, offline, as one table.

It needs halfstep's dependencies. A race is skipped without its peer's package. ``--only WORD``
picks the checks with that in their names, such as a part: engine, paths, compile, half or race.
``--device cpu`` runs the script's own logic at a tiny size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import gpu_engine
import gpu_paths
import gpu_speed
import torch
from gpu_rig import Rig, Skipped

from halfstep.recipes.registry import BUILT_IN
from halfstep.runtime.errors import first_line
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import table


def _each(part: str, check, names) -> dict:
    return {f"{part}_{name}": partial(check, name=name) for name in names}


CHECKS = {
    **{f"engine_{check.__name__}": check for check in gpu_engine.CHECKS},
    **{f"paths_{check.__name__}": check for check in gpu_paths.CHECKS},
    **_each("compile", gpu_paths.compilation_agrees, ("conformer", "wav2vec2")),
    **_each("half", gpu_speed.half_is_no_slower, (*BUILT_IN, "sv2tts-tacotron")),
    **_each("race", gpu_speed.beats_its_peers, gpu_speed.TARGETS),
}
"""Each takes a ``Rig``, and gives whether it passed and what it found."""

_RESULT = "result.json"


def outcome(name: str, rig: Rig) -> tuple[str, str]:
    try:
        passed, finding = CHECKS[name](rig)
    except Skipped as reason:
        return "skipped", str(reason)
    except ModuleNotFoundError as error:
        return "skipped", f"needs {error.name}"
    except Exception as error:
        traceback.print_exc()
        return "ERROR", f"{type(error).__name__}: {first_line(error)}"
    return "pass" if passed else "FAIL", finding


def outcome_in_a_child(name: str, rig: Rig, seconds: float) -> tuple[str, str]:
    """A CUDA error spoils its whole process, and a check that hangs must not cost the table."""
    if seconds <= 0:
        return "UNFINISHED", f"no time was left: run it by --only {name}"
    (result := rig.folder / _RESULT).unlink(missing_ok=True)
    command = [sys.executable, __file__, "--device", rig.device, "--child", name, rig.folder]
    try:
        status = subprocess.run(command, stdout=sys.stderr, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return "UNFINISHED", f"stopped after {seconds:.0f} s: run it by --only {name}"
    if not result.exists():
        return "ERROR", f"its process ended with status {status}"
    return tuple(json.loads(result.read_text()))


def machine(rig: Rig) -> str:
    facts = hardware.describe(rig.place)
    if rig.is_gpu:
        facts |= {
            "GPUs": torch.cuda.device_count(),
            "memory": f"{torch.cuda.get_device_properties(rig.place).total_memory / 1e9:.0f} GB",
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "host": hardware.processor().name,
        }
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--minutes", type=float, default=9, help="the most that each part may take")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        rig = Rig(arguments.device, Path(arguments.child[1]))
        (rig.folder / _RESULT).write_text(json.dumps(outcome(arguments.child[0], rig)))
        return
    if not (names := [n for n in CHECKS if any(word in n for word in arguments.only)]):
        sys.exit(f"No check has that in its name. They are: {', '.join(CHECKS)}.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU, so nothing was checked.")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    rows, deadlines = [("part", "check", "result", "finding")], {}
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(arguments.device, Path(folder))
        os.environ["HALFSTEP_CACHE"] = str(rig.folder / "cache")  # so that all is timed anew
        for name in names:
            part, _, check = name.partition("_")
            deadline = deadlines.setdefault(part, time.monotonic() + 60 * arguments.minutes)
            result, finding = outcome_in_a_child(name, rig, deadline - time.monotonic())
            rows.append((part, check.replace("_", " "), result, finding.replace("|", "/")))
            print(*rows[-1], sep=": ", file=sys.stderr, flush=True)
    print(machine(rig), table(rows), sep="\n\n")
    sys.exit(any(row[2].isupper() for row in rows))


if __name__ == "__main__":
    main()
