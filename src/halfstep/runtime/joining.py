"""Making a job's process groups, and preventing what often goes wrong with that on a cluster."""

import datetime
import ipaddress
import os
import socket
import struct
import sys
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import TrainingError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say, warn

_POLL_SECONDS = 0.02
_FAN_IN = 8
_NCCL_WARM_UP_ELEMENTS = (1, 2**23)
"""NCCL connects anew for each algorithm, and takes other ones for large messages."""

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address
_ADDRESS_IN_REPLY = slice(20, 24)
_ANY_PORT = 9


def spans_hosts(size: int) -> bool:
    """Return whether the job's ranks may be on several hosts."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < size


def init_default_group(device: torch.device, timeout: datetime.timedelta) -> None:
    """Make the default process group from the environment variables that ``torchrun`` sets."""
    from torch.distributed.rendezvous import rendezvous

    if device.type == "cuda":
        torch.cuda.set_device(device)
    shared_store, rank, size = next(rendezvous("env://", timeout=timeout))
    prefix = _agree_on_prefix(shared_store, rank, size, timeout)
    store = dist.PrefixStore(prefix, shared_store)  # type: ignore[attr-defined]
    choose_gloo_interface(store, rank, size)
    dist.init_process_group(
        backend="nccl" if device.type == "cuda" else "gloo",
        timeout=timeout,
        world_size=size,
        rank=rank,
        store=store,
    )


class Branch(NamedTuple):
    """A few ranks, the lowest of which gathers the others' numbers."""

    group: "dist.ProcessGroup"
    ranks: range


def make_branches(everyone: "dist.ProcessGroup", timeout: datetime.timedelta) -> list[Branch]:
    """Return this rank's way up a tree of gloo groups, whose root is rank 0. All must call it."""
    size = dist.get_world_size()
    # With a bound device, some versions of PyTorch split NCCL's group for those left out.
    if size <= _FAN_IN or getattr(dist.group.WORLD, "bound_device_id", None):
        return [Branch(everyone, range(size))]
    branches = []
    level = range(size)
    while len(level) > 1:
        for first in range(0, len(level), _FAN_IN):
            ranks = level[first : first + _FAN_IN]
            if len(ranks) > 1:
                group = dist.new_group(list(ranks), timeout, backend="gloo")
                if dist.get_rank() in ranks:
                    branches.append(Branch(group, ranks))
        level = level[::_FAN_IN]
    return branches


def warm_up_nccl(device: torch.device) -> None:
    """Let NCCL allocate its buffers now, while the GPU has room.

    It would do so at its first collective. In a resumed run that follows a pass, whose memory
    PyTorch's allocator still holds.
    """
    if device.type != "cuda" or "nccl" not in dist.get_backend():
        return
    for count in _NCCL_WARM_UP_ELEMENTS:
        message = torch.zeros(count, device=device)
        dist.all_reduce(message)
        dist.broadcast(message, src=0)
    torch.cuda.synchronize(device)


def warn_of_too_few_cores(device: torch.device) -> None:
    """Say so if Slurm has given all of this host's ranks a core or two, as it does by default."""
    if "SLURM_JOB_ID" not in os.environ or "SLURM_CPUS_PER_TASK" in os.environ:
        return
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    needed = 2 * ranks if device.type == "cuda" else ranks  # a GPU needs a loader's worker too
    cores = hardware.usable_cores()
    if cores < needed:
        warn(
            f"Slurm has given {cores} core(s) to this host's {ranks} training process(es) and "
            f"their loaders, which will be slow. Add --cpus-per-task={8 * ranks} to sbatch and "
            "srun.",
            "slow",
        )


def choose_gloo_interface(store: torch_compat.KeyValueStore, rank: int, size: int) -> None:
    """Keep gloo from listening where no other host can reach it. All ranks must call it.

    gloo listens at the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
    """
    master = os.environ.get("MASTER_ADDR")
    if store is None or master is None or sys.platform != "linux":
        return
    own = _address_towards(master)
    store.set(f"halfstep/address/{rank}", own or "")
    if _INTERFACE_VARIABLE in os.environ or not spans_hosts(size) or _name_is_reachable():
        return
    # The master's host may reach itself by loopback, so it looks for the way to another rank.
    for other in reversed(range(size)):
        if own:
            break
        address = store.get(f"halfstep/address/{other}").decode()
        own = _address_towards(address) if address else None
    if own is None:  # all ranks are on this host
        return
    interface = _interface_with(own)
    problem = f"This host's name, {socket.gethostname()}, has no address that others can reach"
    if interface is None:
        warn(f"{problem}. If the job cannot connect, set {_INTERFACE_VARIABLE}.")
        return
    os.environ[_INTERFACE_VARIABLE] = interface
    say(f"{problem}, so gloo uses {interface} ({own}). {_INTERFACE_VARIABLE} chooses another.")


def _name_is_reachable() -> bool:
    """Look for gloo's choice: the first address of the host's name that can be bound."""
    with suppress(OSError):
        addresses = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
        for family, kind, _, _, address in addresses:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not ipaddress.ip_address(address[0]).is_loopback
    return False


def _address_towards(host: str) -> str | None:
    """Return this host's address on the route to another, unless that is loopback."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, _ANY_PORT))  # for UDP this only looks the route up
        address: str = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return None


def _interface_with(address: str) -> str | None:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[_ADDRESS_IN_REPLY]) == address:
                    return name
    return None


def _agree_on_prefix(
    store: torch_compat.KeyValueStore, rank: int, size: int, timeout: datetime.timedelta
) -> str:
    """Return a prefix for the store's keys that no earlier start of the job has used.

    ``torchrun`` keeps its store across restarts, with the dead ranks' addresses in it, and counts
    restarts differently on each host. So each rank posts a new token, and rank 0 answers tokens,
    stale or not, until all ranks have picked up its own token, which is the prefix.
    """
    token = uuid.uuid4().hex
    if rank != 0:
        store.set(f"halfstep/token/{rank}", token)
        prefix: str = store.get(f"halfstep/answer/{token}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix

    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{token}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TrainingError(f"Not all of the {size} processes have started. See their logs.")
        for other_rank in range(1, size):
            other_token = store.get(f"halfstep/token/{other_rank}").decode()
            store.set(f"halfstep/answer/{other_token}", token)
        time.sleep(_POLL_SECONDS)
    return token
