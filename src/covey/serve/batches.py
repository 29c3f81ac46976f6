"""`forward` and `forward_backward` on the wire: check a request, and write its reply."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from covey.errors import InputError
from covey.serve.losses import StockLoss, stock_loss

_DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}


@dataclass(frozen=True)
class Bounds:
    vocabulary: int
    tokens: int
    """In one sequence."""
    size: int
    """Of one request or reply, in bytes."""

    def check_ids(self, least: int, greatest: int, where: str) -> None:
        if least < 0 or greatest >= self.vocabulary:
            raise InputError(
                f"{where}: the token id {least if least < 0 else greatest} is out of range. This "
                f"model's run from 0 to {self.vocabulary - 1}."
            )

    def check_length(self, length: int, where: str) -> None:
        if not 0 < length <= self.tokens:
            raise InputError(f"{where} has {length} tokens, and must have 1 to {self.tokens}.")

    def check_sequence(self, tokens: Sequence[int], where: str) -> None:
        self.check_length(len(tokens), where)
        self.check_ids(min(tokens), max(tokens), where)


@dataclass(frozen=True)
class Datum:
    tokens: list[int]
    targets: Tensor
    """[tokens] or [tokens, k]."""
    inputs: Mapping[str, Tensor]
    """Float32, each of the targets' shape."""


@dataclass(frozen=True)
class Batch:
    data: list[Datum]
    loss: StockLoss
    forward_only: bool


def read_batch(request: Any, bounds: Bounds) -> Batch:
    config = dict(request.loss_fn_config) | {
        key: value.text if value.HasField("text") else value.number
        for key, value in request.loss_fn_config_v2.items()
    }
    loss = stock_loss(request.loss_fn, config)
    if not request.data:
        raise InputError("data is empty.")
    # A sparse tensor can stand for any number of cells, and each target's takes 4 bytes to answer.
    shapes = (tensor.shape for datum in request.data for tensor in datum.loss_fn_inputs.values())
    if 4 * sum(abs(math.prod(shape[:2])) for shape in shapes) > bounds.size:
        raise InputError(
            "The request is too large once its sparse tensors are filled in. Send fewer data at a "
            "time, or raise the server's limits.request_mb."
        )
    data = [_datum(each, loss, bounds, f"data[{at}]") for at, each in enumerate(request.data)]
    return Batch(data, loss, request.forward_only)


def write_output(batch: Batch, logprobs: Sequence[Tensor]) -> bytes:
    output, total = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord"), 0.0
    narrow = all(own.ndim == 1 for own in logprobs)  # Else the losses would double a large reply.
    for datum, own in zip(batch.data, logprobs, strict=True):
        losses = batch.loss(own, datum.inputs)
        total += float(losses.sum(dtype=torch.float64))
        fields = {"logprobs": own} | ({"elementwise_loss": losses} if narrow else {})
        record = output.loss_fn_outputs.add(num_datums=1)
        for name, tensor in fields.items():
            field, data = record.fields[name], tensor.numpy().tobytes()
            field.data, field.dtype = data, pb.DTYPE_FLOAT32
            field.offsets = np.array([0, len(data)], np.int64).tobytes()
            field.trailing_shape.extend(tensor.shape[1:])
    output.metrics["loss:sum"] = total
    return bytes(output.SerializeToString())


def _datum(message: Any, loss: StockLoss, bounds: Bounds, where: str) -> Datum:
    chunks = message.model_input
    if not all(c.HasField("encoded_text") and len(c.encoded_text.tokens) % 4 == 0 for c in chunks):
        raise InputError(f"{where}.model_input: this server takes only token ids.")
    bounds.check_length(
        sum(len(c.encoded_text.tokens) for c in chunks) // 4, f"{where}.model_input"
    )
    tokens = np.frombuffer(b"".join(c.encoded_text.tokens for c in chunks), np.int32).tolist()
    bounds.check_sequence(tokens, f"{where}.model_input")

    names, needed = set(message.loss_fn_inputs), {"target_tokens", *loss.needs}
    if not needed <= names <= needed | set(loss.config):
        raise InputError(
            f"{where}.loss_fn_inputs has {sorted(names)}, but this loss takes {sorted(needed)}."
        )
    inputs = {name: _tensor(message.loss_fn_inputs[name], f"{where}: {name}") for name in names}
    targets = inputs.pop("target_tokens")
    if targets.is_floating_point() or len(targets) != len(tokens):
        raise InputError(
            f"{where}: target_tokens must be integers of shape [{len(tokens)}] or "
            f"[{len(tokens)}, k], as model_input has {len(tokens)} tokens. It is "
            f"{str(targets.dtype).removeprefix('torch.')} of shape {list(targets.shape)}."
        )
    bounds.check_ids(int(targets.min()), int(targets.max()), f"{where}: target_tokens")
    for name, tensor in inputs.items():
        if tensor.shape != targets.shape:
            raise InputError(
                f"{where}: {name} has shape {list(tensor.shape)}, but target_tokens has "
                f"{list(targets.shape)}."
            )
        if not tensor.isfinite().all():
            raise InputError(f"{where}: {name} holds NaN or infinity.")
    return Datum(tokens, targets.long(), {name: t.float() for name, t in inputs.items()})


def _tensor(message: Any, where: str) -> Tensor:
    shape = list(message.shape)
    try:
        dtype = _DTYPES[message.dtype]
        if len(shape) > 2 or min(shape, default=1) < 1:
            raise ValueError
        if message.HasField("sparse_csr"):
            array = _filled_in(message.sparse_csr, shape, dtype)
        else:
            array = np.frombuffer(message.dense, dtype).reshape(shape or -1).copy()
    except (KeyError, ValueError, IndexError):
        raise InputError(
            f"{where} is not a tensor of one or two dimensions that fills its shape, {shape}."
        ) from None
    return torch.from_numpy(array)


def _filled_in(sparse: Any, shape: list[int], dtype: Any) -> Any:
    values = np.frombuffer(sparse.values, dtype)
    starts, columns = (
        np.frombuffer(b, np.int64) for b in (sparse.crow_indices, sparse.col_indices)
    )
    if not (len(columns) == len(values) == starts[-1] == starts.max()) or starts.min() != 0:
        raise ValueError
    if len(starts) != shape[0] + 1:
        raise ValueError
    array = np.zeros(shape, dtype)
    rows = np.repeat(np.arange(shape[0]), np.diff(starts))
    array.flat[np.ravel_multi_index((rows, columns), shape)] = values
    return array
