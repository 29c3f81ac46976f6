"""What Python code sees of the device: `tensor.device`, `device="cuda"`, `tensor.cpu()`..."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.gpu.simulator.memory import Place, on_device, place_of, tensors_in, unobserved

CUDA = torch.device("cuda", 0)

_ANSWERS_ON_DEVICE = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}
_NAME_A_DEVICE = {torch.device, torch._C._nn._parse_to}


class Frontend(TorchFunctionMode):
    """Translates one thread's calls that mention CUDA into calls on marked CPU tensors."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if self._device.is_off or function in _NAME_A_DEVICE:
            return function(*arguments, **options)
        if function in _ANSWERS_ON_DEVICE:
            return _ANSWERS_ON_DEVICE[function] if on_device(*arguments) else function(*arguments)
        if method := _METHODS.get(function):
            return method(self._device, *arguments, **options)
        named = _place_named(options.get("device"))
        if named is Place.DEVICE:
            options["device"] = "cpu"
        if options.pop("pin_memory", False):
            named = Place.PINNED
        if function in _FROM_DATA:
            return _from_data(self._device, function, named, arguments, options)
        follows = any(map(on_device, tensors_in(arguments, options)))
        place = named or (Place.DEVICE if follows else Place.HOST)
        with self._device.placing(place, asked=bool(named)):
            return function(*arguments, **options)


def _place_named(name):
    """The place of a `device` argument. None if there is none, or it is "meta"."""
    if name is None:
        return None
    kind = "cuda" if isinstance(name, int) else torch.device(name).type
    return {"cuda": Place.DEVICE, "cpu": Place.HOST}.get(kind)


def _from_data(device, function, named, arguments, options):
    with device.placing(Place.HOST):
        tensor = function(*arguments, **options)
    if function is Tensor.new_tensor and on_device(arguments[0]):
        named = named or Place.DEVICE
    if named is Place.PINNED:
        return device.put(tensor, named)
    return _move(device, tensor, named) if named else tensor


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, place, non_blocking):
        ctx.device, ctx.origin = device, Place.DEVICE if on_device(tensor) else Place.HOST
        if non_blocking and place is Place.HOST:
            place = Place.PINNED
        with unobserved():
            copy = device.put(torch.empty_like(tensor), place)
        return copy.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _move(ctx.device, grad, ctx.origin), None, None, None


def _move(device, tensor, place, non_blocking=False):
    if on_device(tensor) == (place is Place.DEVICE):
        return tensor
    return _Transfer.apply(tensor, device, place, non_blocking)


def _to(device, tensor, /, *arguments, copy=False, **options):
    target, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    place = _place_named(target)
    if like := tensors_in(arguments):
        place = Place.DEVICE if on_device(like[0]) else place
    if place is None or tensor.is_meta:
        return Tensor.to(tensor, *arguments, copy=copy, **options)
    return _move(device, Tensor.to(tensor, dtype or tensor.dtype, copy=copy), place, non_blocking)


def _pin_memory(device, tensor):
    if on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return device.put(tensor.clone(), Place.PINNED)


def _tolist(device, tensor):
    return _move(device, tensor, Place.HOST).tolist()


def _numpy(device, tensor, *, force=False):
    if on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _move(device, tensor, Place.HOST).numpy(force=force)


_METHODS = {
    Tensor.to: _to,
    Tensor.cpu: lambda device, tensor: _move(device, tensor, Place.HOST),
    Tensor.cuda: lambda device, tensor, /, *_, **__: _move(device, tensor, Place.DEVICE),
    Tensor.type_as: _to,
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda device, tensor: place_of(tensor) is Place.PINNED,
    Tensor.tolist: _tolist,
    Tensor.numpy: _numpy,
}
