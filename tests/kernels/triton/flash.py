"""FlashAttention's two operators for the CPU, which has none, so that their callers can be tested.

As in the real backward pass, the weights come from the log masses that the caller passes in.
Values are rounded where the real kernels round them, since the start-up check must allow for that.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _sequences(queries, keys, starts, key_starts, max_q, max_k, scale, window_size_left):
    """Each sequence's rows of the queries and of the keys, and its masked scores [heads, n, m]."""
    assert queries.itemsize == 2 and starts.dtype == key_starts.dtype == torch.int32
    for rows, key_rows in zip(*(pairwise(x.tolist()) for x in (starts, key_starts)), strict=True):
        q, k = queries[slice(*rows)], keys[slice(*key_rows)]
        assert len(q) <= max_q and len(k) <= max_k
        scores = torch.einsum("nhd,mhd->hnm", q.float(), k) * scale
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        if window_size_left >= 0:
            seen = seen.triu(len(k) - len(q) - window_size_left)
        yield slice(*rows), slice(*key_rows), scores.masked_fill(~seen, -torch.inf)


def _for_each_head(queries, *tensors):
    return (x.float().repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in tensors)


def _rounded(x, like):
    return x.to(like.dtype).float()


def forward(queries, keys, values, *layout, scale, window_size_left, window_size_right):
    keys, values = _for_each_head(queries, keys, values)
    outputs, log_masses = queries.new_empty(queries.shape), torch.empty(queries.shape[1::-1])
    for rows, key_rows, scores in _sequences(queries, keys, *layout[:4], scale, window_size_left):
        log_masses[:, rows] = scores.logsumexp(-1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        sums = _rounded(weights, queries) @ values[key_rows].transpose(0, 1)
        outputs[rows] = (sums / weights.sum(-1, keepdim=True)).transpose(0, 1)
    return outputs, log_masses, torch.zeros(2), torch.zeros(()), torch.empty(0)


def backward(
    grads, queries, k, v, outputs, log_masses, *layout, scale, window_size_left, window_size_right
):
    keys, values = _for_each_head(queries, k, v)
    dq, dk, dv = (torch.empty(x.shape) for x in (queries, keys, values))
    for rows, key_rows, scores in _sequences(queries, keys, *layout[:4], scale, window_size_left):
        weights, grad = (scores - log_masses[:, rows, None]).exp(), grads[rows].float()
        baseline = (grad * outputs[rows]).sum(-1).T[:, :, None]
        ds = weights * (torch.einsum("nhd,mhd->hnm", grad, values[key_rows]) - baseline)
        ds, weights = _rounded(ds, queries) * scale, _rounded(weights, queries)
        dq[rows] = torch.einsum("hnm,mhd->nhd", ds, keys[key_rows])
        dk[key_rows] = torch.einsum("hnm,nhd->mhd", ds, queries[rows].float())
        dv[key_rows] = torch.einsum("hnm,nhd->mhd", weights, grad)
    dk, dv = (_rounded(x, k).unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    return tuple(x.to(queries.dtype) for x in (dq, dk, dv))


@contextmanager
def on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
