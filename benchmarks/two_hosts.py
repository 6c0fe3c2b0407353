"""``Stepper`` against DistributedDataParallel on two hosts, which are network namespaces.

Their link is slowed until sending the gradients takes as long as the backward pass. ``measure``
makes the hosts, and starts this file on each.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from timing import Row, median_and_range, ratios, time_in_turn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from workloads import (
    CONFORMER_CLIP_NORM,
    bare_step,
    conformer_and_optimizer,
    conformer_batch,
    ctc_loss,
)

from halfstep import Stepper
from halfstep.engine.step.gradient_sync import SyncAfterVote
from halfstep.runtime import distributed
from halfstep.runtime.distributed import World
from halfstep.runtime.system import hardware

_TITLE = "two hosts, base, on a link as slow as the backward pass"
_INTERFACE = "link0"
_ADDRESSES = ("10.0.0.1", "10.0.0.2")  # which exist only inside the namespaces
_CLIPS = 8
_PATIENCE_SECONDS = 900


def measure(rounds: int = 10) -> list[Row]:
    """Time steps of the base Conformer in turn, or say why there can be no namespaces."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return [Row(_TITLE, "skipped: it needs Linux, with ip and tc from iproute2")]
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(_two_hosts())
        except subprocess.CalledProcessError as error:
            cause = error.stderr.strip().splitlines()[0]
            return [Row(_TITLE, f"skipped: it needs root's rights over the network ({cause})")]
        found = _run_on(hosts, rounds)

    seconds = found["seconds"]
    link = (
        f"{found['bits_per_second'] / 1e9:.2f} Gb/s: {found['sending']:.2f} s to send, "
        f"{found['backward']:.2f} s backward"
    )
    speed = median_and_range(ratios(seconds["ddp"], seconds["halfstep"]))
    without = median_and_range(ratios(seconds["ddp"], seconds["after the vote"]))
    return [
        Row(_TITLE, link),
        Row("  speed / PyTorch DDP's", speed),
        Row("  the same without overlap", without),
        Row("  a vote, before the link is slowed", f"{found['vote'] * 1e6:.0f} µs"),
    ]


def _call(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


def _shape(bits_per_second: float, host: str | None = None) -> None:
    place = f"-n {host}" if host else ""
    limits = f"rate {bits_per_second:.0f}bit burst 512kb latency 50ms"
    _call(f"tc {place} qdisc replace dev {_INTERFACE} root tbf {limits}")


@contextmanager
def _two_hosts() -> Iterator[list[str]]:
    """Make two namespaces with a link between them, which goes when they do."""
    hosts = [f"halfstep-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _call(f"ip netns add {host}")
            stack.callback(_call, f"ip netns delete {host}")
        ends = [f"name {_INTERFACE} netns {host}" for host in hosts]
        _call(f"ip link add {ends[0]} type veth peer {ends[1]}")
        for host, address in zip(hosts, _ADDRESSES, strict=True):
            _call(f"ip -n {host} address add {address}/24 dev {_INTERFACE}")
            _call(f"ip -n {host} link set {_INTERFACE} up")
            _call(f"ip -n {host} link set lo up")
            _shape(30e9, host)
        yield hosts


def _run_on(hosts: list[str], rounds: int) -> dict:
    environment = os.environ | {
        "MASTER_ADDR": _ADDRESSES[0],
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // 2, 1)),
        "HALFSTEP_TIMEOUT_SECONDS": "300",
    }
    environment.pop("GLOO_SOCKET_IFNAME", None)
    with ExitStack() as stack:
        processes = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, __file__, str(rounds)]
            own = environment | {"RANK": str(rank)}
            process = subprocess.Popen(command, env=own, stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        output, _ = processes[0].communicate(timeout=_PATIENCE_SECONDS)
    return json.loads(output)


def _mean_over_ranks(world: World, seconds_of: Callable[[], float], repeats: int) -> float:
    samples = []
    for _ in range(repeats):
        world.barrier()
        samples.append(seconds_of())
    [total] = world.all_reduce_sum([statistics.median(samples)])
    return total / world.size


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _slow_the_link(world: World, model: nn.Module, batch: dict) -> dict[str, float]:
    """Set this host's rate from the backward pass's time, and correct it by a trial."""

    def backward_seconds() -> float:
        model.zero_grad()
        return _seconds_of(ctc_loss(model, batch).total.backward)

    message = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))

    def sending_seconds() -> float:
        return _seconds_of(lambda: torch.distributed.all_reduce(message))

    backward = _mean_over_ranks(world, backward_seconds, repeats=3)
    rate = 8 * message.nbytes / backward
    _shape(rate)
    rate *= _mean_over_ranks(world, sending_seconds, repeats=2) / backward
    _shape(rate)
    sending = _mean_over_ranks(world, sending_seconds, repeats=2)
    return {"backward": backward, "sending": sending, "bits_per_second": rate}


def _race(rounds: int) -> None:
    hardware.tune_process()
    overlapped, after_the_vote = (
        Stepper(*conformer_and_optimizer(), ctc_loss, "fp32", clip_norm=CONFORMER_CLIP_NORM)
        for _ in range(2)
    )
    world = distributed.current()
    after_the_vote._transaction.gradient_sync = SyncAfterVote(world)
    model, optimizer = conformer_and_optimizer()
    batch = conformer_batch(_CLIPS)
    vote = _mean_over_ranks(world, lambda: _seconds_of(world.barrier), repeats=200)
    link = _slow_the_link(world, model, batch)

    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    jobs = {
        "halfstep": lambda: overlapped.step(batch),
        "ddp": lambda: bare_step(ddp_model, optimizer, batch),
        "after the vote": lambda: after_the_vote.step(batch),
    }
    jobs["halfstep"]()  # each settles its buckets only in its second step
    jobs["ddp"]()
    seconds = time_in_turn(jobs, rounds)
    if world.is_main:
        print(json.dumps({"seconds": seconds, "vote": vote, **link}), flush=True)
    distributed.leave()


if __name__ == "__main__":
    _race(rounds=int(sys.argv[1]))
