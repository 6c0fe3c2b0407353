"""The fake GPU notices what a real one would punish. Without that, its tests would prove little."""

import fake_gpu as package
import pytest
import torch
import torch.nn.functional as F
from fake_gpu import GPU, Race
from torch import nn

from halfstep.runtime.cuda.capture import Recorder

WAYS_TO_WAIT = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "condition": lambda x: bool(x[0]),
    "blocking copy": lambda x: torch.ones(3).to(GPU),
    "blocking copy into": lambda x: x.copy_(torch.ones(3)),
    "copy of pageable memory": lambda x: x.copy_(torch.ones(3), non_blocking=True),
    "literal": lambda x: torch.tensor([1.0], device=GPU),
    "host's indices": lambda x: x[torch.tensor([0, 1])],
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "PyTorch's CTC": lambda x: F.ctc_loss(x.expand(4, 1, 3), x[None, :1].long(), [4], [1]),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_a_wait_is_counted_and_spoils_a_capture(fake_gpu, way):
    x = torch.ones(3, device=GPU)
    with fake_gpu.counting() as counts:
        WAYS_TO_WAIT[way](x)
    assert counts.waits
    with pytest.raises(RuntimeError, match="during capture"):
        Recorder(GPU).record(lambda: WAYS_TO_WAIT[way](x))


def test_a_tensor_left_on_the_host_is_refused(fake_gpu):
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(3, device=GPU) + torch.ones(3)


def test_only_what_launches_a_kernel_is_counted(fake_gpu):
    with fake_gpu.counting() as counts:
        x = torch.empty(2, 3, device=GPU).fill_(1)
        x.t()[0].unsqueeze(0).exp()
        torch._foreach_mul_([x, x + 1], 2)
        torch._foreach_mul_([x, x[:, 0]], 2)
    names = [call.name for call in counts.host_calls]
    assert names[:4] == ["fill_", "exp", "add", "_foreach_mul_"]
    assert len(names[4:]) == 2


def test_autocast_follows_cudas_rules(fake_gpu):
    x = torch.ones(2, 2, device=GPU)
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert product.dtype == torch.bfloat16
        assert product.softmax(0).dtype == torch.float32  # which a CPU's rules leave in bf16


def test_attention_and_recurrent_layers_are_one_kernel_with_the_cpus_gradients(fake_gpu):
    def gradients(device):
        torch.manual_seed(0)
        lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True).to(device)
        x = lstm(torch.randn(2, 5, 4).to(device))[0][:, None]
        F.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum().backward()
        return [parameter.grad.cpu() for parameter in lstm.parameters()]

    with fake_gpu.counting() as counts:
        on_the_gpu = gradients(GPU)
    torch.testing.assert_close(on_the_gpu, gradients("cpu"))
    assert {"lstm", "attention_backward"} <= {kernel.name for kernel in counts.kernels}


def test_work_on_another_stream_is_seen_only_after_a_wait(fake_gpu):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(1, device=GPU)
    with pytest.raises(Race):
        x.sum()
    torch.cuda.current_stream().wait_stream(side)
    x.sum()

    del x
    with torch.cuda.stream(side), pytest.raises(Race):
        torch.ones(1, device=GPU)  # in the memory of x, which the sum may still read


def test_pinned_memory_belongs_to_a_copy_until_the_host_has_waited(fake_gpu):
    fetched = torch.ones(2, device=GPU).to("cpu", non_blocking=True)
    assert fetched.isnan().all()
    torch.cuda.synchronize()
    assert fetched.tolist() == [1, 1]

    fetched.to(GPU, non_blocking=True)
    fetched.zero_()
    with pytest.raises(Race, match="the host changed"):
        torch.cuda.synchronize()


def test_a_replay_reads_tensors_and_the_seed_afresh_but_no_python_number(fake_gpu):
    x = torch.ones(50, device=GPU)
    result = torch.zeros(50, device=GPU)
    factors = [2]
    replay = Recorder(GPU).record(lambda: result.copy_(F.dropout(x) * factors[0]))
    x.fill_(3)
    factors[0] = 5

    torch.manual_seed(1)
    replay()
    torch.manual_seed(1)
    assert result.tolist() == (F.dropout(x) * 2).tolist()


def test_a_replay_on_a_freed_tensor_is_noticed(fake_gpu):
    tensors = [torch.ones(2, device=GPU)]
    replay = Recorder(GPU).record(lambda: tensors[0].sum())
    tensors.clear()
    with pytest.raises(Race, match="freed"):
        replay()


@pytest.mark.skipif(bool(package.why_unavailable()), reason="there is no fake GPU")
def test_it_takes_any_size_without_values_and_leaves_no_trace():
    with package.installed(computes=False):
        x = torch.ones(1 << 20, 1 << 20, device=GPU, requires_grad=True)
        (x @ x).sum().backward()
        assert x.grad.shape == x.shape
    assert not torch.cuda.is_available()
    torch.ones(2, requires_grad=True).sum().backward()
