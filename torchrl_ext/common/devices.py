"""Ask a device what it can do. Nothing else in the package knows one accelerator from another.

This covers where a module is, random generators, TF32, autocast and CUDA graphs. A device is asked
through ``torch.get_device_module``, so any that has CUDA's interface is treated like CUDA.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.common.findings import warn
from torchrl_ext.common.networks import modules_of_kind

CPU = torch.device("cpu")
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def accelerator_of(module: object) -> torch.device | None:
    """Where all of a module's parameters are, if that is one place other than the CPU."""
    if not isinstance(module, nn.Module):
        return None
    places = {param.device for param in module.parameters()}
    only = places.pop() if len(places) == 1 else CPU
    return None if only.type in ("cpu", "meta") else only


def moved(data: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    """``data`` on ``device``, or itself if it is there: ``to`` is slow even if it moves nothing."""
    if device is None or data.device == device:
        return data
    places = {getattr(value, "device", None) for value in data.values(True, True)}
    return data if places <= {device, None} else data.to(device)


def has_graphs(device: torch.device) -> bool:
    """Whether it has CUDA's interface, as ROCm does too."""
    return hasattr(_module(device), "CUDAGraph")


def has_fused_adam(device: torch.device) -> bool:
    """Whether torch's fused kernel for Adam runs there."""
    return device.type == "cpu" or has_graphs(device)


def sum_type(device: torch.device) -> torch.dtype:
    """The widest float that it has."""
    return torch.float32 if device.type == "mps" else torch.float64


def uses_tf32(device: torch.device, network: nn.Module) -> bool:
    """Whether the network's float32 products keep only a half-precision float's digits there."""
    if not (has_graphs(device) and _module(device).is_tf32_supported()):
        return False
    matmul, convolution, recurrence = _precisions()
    if matmul == "tf32":
        return True
    kinds: tuple[type, ...] = ()
    if convolution == "tf32":
        kinds += _CONVOLUTIONS
    if recurrence == "tf32":
        kinds += (nn.RNNBase,)
    return torch.backends.cudnn.enabled and bool(modules_of_kind(network, *kinds))


def graph_settings() -> tuple[str, ...]:
    """The settings that a CUDA graph freezes, since they choose its kernels."""
    return _precisions() if _has_a_gpu() else ()


@functools.cache
def _has_a_gpu() -> bool:
    return any(torch.get_device_module(kind).device_count() for kind in _device_types()[:-1])


def _precisions() -> tuple[str, str, str]:
    """For matrix products, and for cuDNN's convolutions and recurrent layers."""
    parts = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn  # type: ignore[attr-defined]
    return parts[0].fp32_precision, parts[1].fp32_precision, parts[2].fp32_precision


def ambient_autocast() -> tuple[str, torch.dtype] | None:
    """The device type and the float type of an ``autocast`` block around the caller."""
    for kind in _device_types():
        if torch.is_autocast_enabled(kind):
            return kind, torch.get_autocast_dtype(kind)
    return None


@functools.cache
def _device_types() -> list[str]:
    """The accelerator that torch was built for, if any, and then the CPU."""
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu"] if accelerator is None else [accelerator.type, "cpu"]


def generator_state(device: torch.device) -> Tensor:
    """The state of the device's global random generator."""
    return torch.get_rng_state() if device.type == "cpu" else _module(device).get_rng_state(device)


def random_state(devices: Iterable[torch.device]) -> Callable[[], None]:
    """Note the states of the devices' generators, and return what puts them back."""
    states = {device: generator_state(device) for device in devices}

    def put_back() -> None:
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                _module(device).set_rng_state(state, device)

    return put_back


class Graph:
    """Calls on fixed memory of one device, captured so that one launch repeats them all.

    Capturing runs no kernel. If it fails, this raises ``RuntimeError`` and torch works as before.
    """

    def __init__(self, device: torch.device, calls: Sequence[Callable[[], object]]) -> None:
        self._calls = calls  # they hold its memory
        try:
            self._launch = _capture(device, calls)
        except RuntimeError:
            # Before torch 2.14, only a capture that succeeds takes the generator out of its mode.
            with contextlib.suppress(RuntimeError):
                _capture(device, [torch.empty(1, device=device).zero_])
            raise

    def __call__(self) -> None:
        self._launch()


def _capture(device: torch.device, calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
    # Not torch.cuda.graph: its stream belongs to whichever GPU was current when it was first used,
    # and after a failure it leaves that stream selected.
    module = _module(device)
    graph = module.CUDAGraph()
    usual, side = module.current_stream(device), module.Stream(device)
    side.wait_stream(usual)
    with module.device(device), module.stream(side):
        try:
            # In the default mode, even pinning memory in another thread would be an error.
            graph.capture_begin(capture_error_mode="thread_local")
            for call in calls:
                call()
            graph.capture_end()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it ends a spoilt capture, and then raises
                graph.capture_end()
            graph.reset()
            raise
    usual.wait_stream(side)
    return graph.replay


def warn_of_no_graph(what: str, error: RuntimeError) -> None:
    """Say that ``what`` goes on without a graph, since its capture raised ``error``."""
    cause = str(error).partition("\n")[0]
    warn(f"{what} runs without a CUDA graph, and so more slowly, because capture failed: {cause}")


def _module(device: torch.device) -> ModuleType:
    return torch.get_device_module(device)
