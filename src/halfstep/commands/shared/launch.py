"""``--devices N``: this command again, in N local processes under ``torchrun``."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import torch

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import Interrupted, TrainingError, UsageError
from halfstep.runtime.system.signals import STOP_SIGNALS

_SHUTDOWN_SECONDS = 600
"""How long a process that was asked to stop has for its step and its checkpoint."""
_ENDED_BY_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)
_STARTED = "_HALFSTEP_LAUNCHER_STARTED"


def is_launched() -> bool:
    """Tell whether this process was started by ``torchrun``."""
    return "LOCAL_RANK" in os.environ


def start_of_the_command(own_start: float) -> float:
    """Give the ``time.monotonic`` at which this process's launcher began, or else its own."""
    return float(os.environ.get(_STARTED, own_start))


def process_count(devices: int | None, device: str | None) -> int:
    """Give the number of processes: ``--devices``, or else one for each visible GPU."""
    gpus = torch.cuda.device_count() if device in (None, "auto", "cuda") else 0
    if sys.platform == "win32" or not torch.distributed.is_available():
        if devices in (None, 1):
            return 1
        raise UsageError(
            "This PyTorch cannot join several processes: on Windows it lacks NCCL and what "
            "torchrun needs. Leave out --devices, or train under Linux or WSL."
        )
    if devices is None:
        return max(gpus, 1)
    if devices > 1 and device == "mps":
        raise UsageError("--device mps is one device. Leave out --devices.")
    if devices > 1 and ":" in (device or ""):
        raise UsageError(f"--device {device} is one device. Choose GPUs by CUDA_VISIBLE_DEVICES.")
    if devices > gpus > 0:
        raise UsageError(f"--devices {devices} is more than the {gpus} visible GPU(s).")
    return devices


def launch(count: int, arguments: Sequence[str], started: float) -> None:
    """Run ``halfstep ARGUMENTS`` in ``count`` processes, and end as the first to fail does.

    ``started`` is when this command began, by ``time.monotonic``.
    """
    torchrun = torch_compat.torchrun()
    threads = max(torch.get_num_threads() // count, 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_SECONDS))
    logging.disable(logging.ERROR)
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    parsed = torchrun.run.parse_args([*flags, "-m", "--", "halfstep", *arguments])

    def pass_on(number: int, _frame: object) -> None:
        raise torchrun.SignalException("stop", signal.Signals(number))

    for number in STOP_SIGNALS:  # the launcher by itself handles only SIGINT and SIGTERM of these
        signal.signal(number, pass_on)
    os.environ[_STARTED] = str(started)
    try:
        torchrun.run.run(parsed)
    except torchrun.SignalException as stop:
        raise Interrupted(stop.sigval) from None
    except torchrun.ChildFailedError as error:
        # The launcher ends the others with SIGTERM, so the cause is a rank that left otherwise.
        failures = error.failures
        rank = min(failures, key=lambda rank: failures[rank].exitcode in _ENDED_BY_SIGTERM)
        if failures[rank].exitcode > 0:
            sys.exit(failures[rank].exitcode)  # it has said why
        raise TrainingError(
            f"Lost rank {rank}, which was ended by {failures[rank].signal_name()}. Run the same "
            "command to resume from the last checkpoint."
        ) from None
    finally:
        del os.environ[_STARTED]
