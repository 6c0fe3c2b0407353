"""Joining a job, finding the one that this process is in, and leaving it."""

import atexit
import datetime
import os
import sys

import torch
import torch.distributed as dist

from halfstep.runtime import joining, torch_compat
from halfstep.runtime.distributed.connections import timeout
from halfstep.runtime.distributed.world import World

_LONG_TIMEOUT = datetime.timedelta(days=1)

# By default process group, since a caller may destroy that one and make another.
_worlds: dict[object, World] = {}


def join(device: torch.device) -> World:
    """Join the job that ``torchrun`` started, or the caller's process group, or a world of one."""
    if not dist.is_available():
        return World()
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return World()
        joining.init_default_group(device, timeout())
    elif dist.group.WORLD not in _worlds:
        store = torch_compat.rendezvous_store()
        joining.choose_gloo_interface(store, dist.get_rank(), dist.get_world_size())
    if dist.group.WORLD not in _worlds:
        joining.warm_up_nccl(device)
        joining.warn_of_too_few_cores(device)
        host_group = dist.new_group(backend="gloo", timeout=timeout())
        world = World(
            rank=dist.get_rank(),
            size=dist.get_world_size(),
            host_group=host_group,
            long_wait_group=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT),
            branches=joining.make_branches(host_group, timeout()),
        )
        _worlds[dist.group.WORLD] = world
        atexit.register(_at_exit, world)
    return _worlds[dist.group.WORLD]


def _at_exit(world: World) -> None:
    """Tell ranks that still wait for this one why it has gone, if the store outlives the ranks."""
    store_is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if store_is_torchruns and dist.is_initialized():
        world.explain_exit(getattr(sys, "last_value", None))
    world.close()


def current() -> World:
    """Return the world that this process has joined, for code such as a recipe's ``evaluate``."""
    if not dist.is_available():
        return World()
    return _worlds.get(dist.group.WORLD, World())


def leave() -> None:
    """End a job that went well. After a failure, waiting for NCCL to shut down could hang."""
    if _worlds and dist.is_initialized():
        current().close()
        _worlds.clear()
        dist.destroy_process_group()
