"""halfstep's precisions hold whatever TF32 flags the user has set, and the flags are put back."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

from halfstep.precision.formats import Numerics
from halfstep.runtime import tf32
from halfstep.runtime.cuda.capture import kernel_settings

backends = torch.backends
HAS_NEW_FLAGS = hasattr(backends, "fp32_precision")

SETTERS = [partial(torch.set_float32_matmul_precision, name) for name in ("high", "medium")]
GETTERS = [torch.get_float32_matmul_precision]
for old in (backends.cuda.matmul, backends.cudnn):
    SETTERS += [partial(setattr, old, "allow_tf32", value) for value in (True, False)]
    GETTERS.append(partial(getattr, old, "allow_tf32"))
if HAS_NEW_FLAGS:
    PARENTS = [backends, backends.cudnn]
    OPERATIONS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    for new in (*PARENTS, *OPERATIONS, backends.mkldnn.matmul):
        SETTERS += [partial(setattr, new, "fp32_precision", value) for value in ("tf32", "ieee")]
        GETTERS.append(partial(getattr, new, "fp32_precision"))


def read_flags():
    """Read every flag. One that PyTorch refuses to tell is ``None``."""
    values = []
    for getter in GETTERS:
        try:
            values.append(getter())
        except RuntimeError:
            values.append(None)
    return values


def reset_flags():
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    if HAS_NEW_FLAGS:
        for flag in (*PARENTS, backends.cuda.matmul, backends.mkldnn.matmul):
            flag.fp32_precision = "none"


@pytest.fixture(autouse=True)
def default_flags():
    yield
    reset_flags()


@pytest.mark.parametrize("enabled", [False, True])
def test_any_mix_of_flags_is_overruled_and_put_back(enabled):
    for setters in itertools.product(SETTERS, repeat=2):
        reset_flags()
        for setter in setters:
            setter()
        before = read_flags()
        outside = kernel_settings()
        with tf32.cuda_tf32(enabled):
            assert None not in read_flags(), setters
            assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == enabled
            assert tf32.in_use() == (enabled, enabled, enabled), setters
        assert read_flags() == before, setters
        assert kernel_settings() == outside


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("users_choice", ["highest", "high", "medium"])
def test_the_old_flags_will_do_as_before_pytorch_2_9(monkeypatch, users_choice, enabled):
    monkeypatch.setattr(tf32, "_HAS_NEW_FLAGS", False)
    torch.set_float32_matmul_precision(users_choice)
    with tf32.cuda_tf32(enabled):
        assert tf32.in_use() == (enabled, enabled, enabled)
    assert torch.get_float32_matmul_precision() == users_choice
    assert backends.cudnn.allow_tf32


@pytest.mark.skipif(not HAS_NEW_FLAGS, reason="needs the flags of PyTorch 2.9")
def test_an_inherited_flag_goes_on_following_the_global_one():
    backends.fp32_precision = "tf32"
    with tf32.cuda_tf32(False):
        pass
    backends.fp32_precision = "ieee"
    assert not any(tf32.in_use())


def test_fp32_on_a_cpu_does_not_let_onednn_round_to_bf16():
    torch.set_float32_matmul_precision("medium")
    assert tf32.cpu_may_round()
    with Numerics("fp32").kernels(nn.Identity(), torch.device("cpu")):
        assert torch.get_float32_matmul_precision() == "highest"
        assert not tf32.cpu_may_round()
    assert torch.get_float32_matmul_precision() == "medium"
