"""The simulated device refuses what a card refuses. Otherwise no test on it would mean much."""

import pytest
import torch

from covey.errors import RunError
from covey.kernels.attention import AttentionSpec
from covey.kernels.cuda_graphs import CudaGraphs
from covey.kernels.kv_cache import DecodeRow, NewPage
from covey.kernels.transfers import Download, upload
from covey.kernels.triton import TritonKernels
from tests.kernels.triton.harness import unchecked_kernels

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("simulator")]

CUDA = torch.device("cuda", 0)


def ones(*size):
    return torch.ones(size or 2, device=CUDA)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x, torch.arange(2.0)]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: x.numpy(),
        lambda x: TritonKernels().add_norm(x[None], x[None], torch.ones(2), 0.1),
    ],
)
def test_tensors_of_the_host_and_the_device_do_not_mix(mistake):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"same device|numpy|cpu"):
        mistake(ones())


def test_a_gradient_crosses_back_to_the_device():
    x = ones().requires_grad_()
    (x[:1].cpu() * torch.tensor([3.0])).sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("action", "kinds"),
    [
        (lambda x: x.view(1, 2) * 2, ["kernel"]),
        (lambda x: upload(torch.ones(2), CUDA), ["upload"]),
        (lambda x: torch.ones(2).to(CUDA, non_blocking=True), ["blocking upload"]),
        (lambda x: x[[1, 0]], ["blocking upload", "kernel"]),
        (lambda x: x.tolist(), ["wait"]),
    ],
)
def test_the_ledger(simulator, action, kinds):
    x = ones()
    with simulator.recording() as entries:
        action(x)
    assert [entry.kind for entry in entries] == kinds


def test_a_download_arrives_only_when_it_is_waited_for():
    assert ones().to("cpu", non_blocking=True).isnan().all()
    assert Download(ones()).result().tolist() == [1, 1]


def graphed(function):
    """A function that has been captured, and is replayed from now on."""
    graphs = CudaGraphs(CUDA, lambda: True)
    graphs.run("key", function, ones())
    return lambda x: graphs.run("key", function, x)


def test_a_capture_computes_nothing_and_a_replay_runs_no_python():
    total, factors = torch.zeros(2, device=CUDA), [2, 3, 100]
    replay = graphed(lambda x: total.add_(x * factors.pop(0)))
    assert total.tolist() == [2, 2]
    assert replay(5 * ones()).tolist() == [17, 17] and factors == [100]


def test_a_graph_keeps_no_tensor_alive():
    weights = [ones()]
    replay = graphed(lambda x: x * weights[0])
    weights[0] = 2 * ones()
    with pytest.raises(RuntimeError, match="freed"):
        replay(ones())


def test_a_replay_may_overwrite_the_output_of_a_graph_that_shares_its_pool():
    graphs = CudaGraphs(CUDA, lambda: True)
    for key in ("first", "second", "second"):
        output = graphs.run(key, torch.neg, ones())
    assert output.tolist() == [-1, -1]
    graphs.run("first", torch.neg, ones())
    assert output.isnan().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x * torch.tensor([1.0, 2.0], device=CUDA),
        lambda x: x.cpu().to(CUDA),
    ],
)
def test_nothing_may_wait_during_a_capture(function):
    with pytest.raises(RunError, match="not permitted when a stream is capturing"):
        graphed(function)


@pytest.mark.parametrize("triton", ["references", "interpreted"])
def test_a_kernel_cannot_follow_the_address_of_a_freed_cache(simulator, triton):
    simulator.triton = triton
    spec = AttentionSpec(1, 1, 8, 1.0)
    cache = unchecked_kernels().kv_cache([spec], 3, 2, torch.float32, CUDA)
    cache.assign([NewPage(1, 0, 1), NewPage(2, 0, 2)])
    attend = cache.decode(torch.tensor([DecodeRow(0, 2, 0, 1, 1, 0)], device=CUDA))
    attend(0, qkv := ones(1, 3, 8))
    cache.release()
    with pytest.raises(Exception, match="illegal memory access"):
        attend(0, qkv)
