"""What CUDA refuses, and what makes its host wait."""

import functools
import re

import torch

from tests.devices.stand_in.memory import is_there, tensors_in

_TRANSFERS = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_NUMBERS = {"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_", "bernoulli_"}
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_READ_BACK |= {"unique_consecutive", "bincount", "repeat_interleave"}


def check(op, args, kwargs):
    """Raise at a tensor that may not be on the CPU. Return whether the host has to wait."""
    family, waits = op.overloadpacket.__name__, False
    given = dict(zip(_names(op), args, strict=False)) | kwargs
    if given.get("generator") is not None:
        raise RuntimeError(f"Expected a generator of the device in {op}, but found 'cpu'")
    for name, value in given.items():
        for tensor in tensors_in(value):
            if name == "indices" and family in _INDEXING:
                waits |= not is_there(tensor) or tensor.dtype is torch.bool
            elif not is_there(tensor) and family in _TRANSFERS:
                waits |= not given.get("non_blocking", False)
            elif not is_there(tensor) and (tensor.ndim or name not in _may_be_numbers(op)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} of {op} is on cpu"
                )
    # Older versions of torch check on the host that no standard deviation is negative.
    waits |= family == "normal" and isinstance(given.get("std"), torch.Tensor)
    return waits or family in _READ_BACK


class DeviceAssertion(BaseException):
    """A kernel has met data that it cannot take. With CUDA, the process cannot go on after that."""


def is_asserted_on_the_device(op, error):
    return "_assert_async" in op.name() or re.search(r"index -?\d+ is out of bounds", str(error))


def reads_host_memory(op, args):
    return op.overloadpacket.__name__ in _TRANSFERS and not all(map(is_there, tensors_in(args)))


@functools.cache
def _names(op):
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def _may_be_numbers(op):
    """The arguments that may be a tensor on the CPU, if it has no dimension."""
    family = op.overloadpacket.__name__
    plain = getattr(torch.ops.aten, family.removesuffix("_"), op.overloadpacket)
    elementwise = any(torch.Tag.pointwise in getattr(plain, x).tags for x in plain.overloads())
    if family == "equal" or not (elementwise or family in _TAKE_NUMBERS or "_foreach" in family):
        return {"lr"}
    return {x.name for x in op._schema.arguments if not (x.alias_info and x.alias_info.is_write)}
