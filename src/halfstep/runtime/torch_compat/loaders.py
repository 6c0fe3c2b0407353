"""A ``DataLoader``'s worker processes, and whether its iteration is PyTorch's own."""

from typing import Any

import torch

from halfstep.runtime.torch_compat.lookup import find


def kill_loader_workers(iterator: object) -> None:
    """End the worker processes of a ``DataLoader``'s iterator now.

    Without the private names, PyTorch ends them when the iterator is garbage-collected.
    """
    workers = list(getattr(iterator, "_workers", ()))
    shut_down = getattr(iterator, "_shutdown_workers", None)
    if shut_down is None:
        return
    shut_down()
    for worker in workers:
        worker.kill()  # one that is still loading ignores the loader's SIGTERM


def abandon_loader_workers(iterator: Any) -> None:
    """Give up a ``DataLoader``'s iterator whose worker has died, without an orderly shutdown.

    That would wait for ever on a lock that the dead worker held, or on half a message of its.
    """
    if not hasattr(iterator, "_shutdown_workers"):
        return
    iterator._shutdown = True
    stop_watching = find("torch._C:_remove_worker_pids")
    if stop_watching and getattr(iterator, "_worker_pids_set", False):
        stop_watching(id(iterator))
        iterator._worker_pids_set = False
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for queue in getattr(iterator, "_index_queues", ()):
        queue.cancel_join_thread()
    for worker in getattr(iterator, "_workers", ()):
        worker.kill()


def forget_persistent_workers(loader: Any) -> None:
    """Make a ``DataLoader`` start new workers, once its persistent ones have been ended."""
    if isinstance(loader, torch.utils.data.DataLoader):
        loader._iterator = None


def iterates_as_a_data_loader(loader: object) -> bool:
    """Return whether this is PyTorch's or torchdata's loader, with no iteration of its own."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        return False
    methods = (getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator"))
    modules = (getattr(method, "__module__", "torch.") for method in methods)
    return all(module.startswith(("torch.", "torchdata.")) for module in modules)
