"""What is prevented, or named, as a process joins its job."""

import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist

from halfstep import UsageError
from halfstep.runtime import distributed, joining
from halfstep.runtime.system import hardware

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("cores", "is_named"), [(1, True), (64, False)])
def test_slurms_default_of_one_core_is_named(monkeypatch, capsys, cores, is_named):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setattr(hardware, "usable_cores", lambda: cores)
    joining.warn_of_too_few_cores(CUDA)
    assert ("--cpus-per-task=64" in capsys.readouterr().err) == is_named


def test_nccl_makes_small_and_large_collectives_before_any_pass(monkeypatch):
    sizes = []
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "all_reduce", sizes.append)
    monkeypatch.setattr(dist, "broadcast", lambda message, src: None)
    monkeypatch.setattr(torch, "zeros", lambda count, device: count)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    joining.warm_up_nccl(CUDA)
    assert min(sizes) == 1
    assert 4 * max(sizes) >= 32 * 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux for its interfaces")
@pytest.mark.parametrize(
    ("rank", "master", "other", "interface"),
    [
        (1, "first", "", "eth7"),
        (0, "itself", "second", "eth7"),
        (0, "itself", "", None),
    ],
    ids=["towards the master", "on the master's host", "all on one host"],
)
def test_gloo_is_kept_off_a_name_that_means_loopback(monkeypatch, rank, master, other, interface):
    environment = {"MASTER_ADDR": master, "LOCAL_WORLD_SIZE": "1"}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    routes = {"first": "own address", "second": "own address"}
    monkeypatch.setattr(joining, "_address_towards", routes.get)
    monkeypatch.setattr(joining, "_interface_with", {"own address": "eth7"}.get)
    store = dist.HashStore()
    store.set(f"halfstep/address/{1 - rank}", other)
    joining.choose_gloo_interface(store, rank, size=2)
    assert environment.get("GLOO_SOCKET_IFNAME") == interface


@pytest.mark.parametrize("text", ["30m", "0", "-1", "inf", "nan"])
def test_a_time_out_that_is_no_number_of_seconds_is_refused(text, monkeypatch):
    monkeypatch.setenv("HALFSTEP_TIMEOUT_SECONDS", text)
    with pytest.raises(UsageError, match=f"HALFSTEP_TIMEOUT_SECONDS is '{text}'. Set it"):
        distributed.timeout()
