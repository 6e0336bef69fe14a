"""Show the same bytes as a tensor on the device, or as one on the CPU."""

import torch

DEVICE = torch.device(torch._C._get_privateuse1_backend_name(), 0)
AS_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def install():
    def allocate(cls, *size, device=None, **rest):
        if device is None or torch.device(device).type != DEVICE.type:
            return torch._C.StorageBase.__new__(cls, *size, device=device, **rest)
        return _relabelled(torch.UntypedStorage(*size))

    torch.UntypedStorage.__new__ = allocate
    # Or moving a module here would give it new parameters, which a move to CUDA does not.
    torch.__future__.set_swap_module_params_on_conversion(True)


def is_there(tensor):
    return not tensor.is_cpu


def tensors_in(value):
    """Unlike torch's pytrees, this is quick enough to run for every kernel."""
    if isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def replaced(value, function):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: replaced(item, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([replaced(item, function) for item in value])
    return value


def on_host(tensor):
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    backing = getattr(tensor.untyped_storage(), "backing", None)
    return twin if backing is None else twin.set_(backing, *_window(tensor))


def on_device(twin, neighbours, into=None):
    """A result that is a view must have the storage object of its source, among ``neighbours``."""
    backing = twin.untyped_storage()
    shared = (
        storage
        for storage in map(torch.Tensor.untyped_storage, neighbours)
        if getattr(storage, "backing", None) is backing
        and (storage.data_ptr(), storage.nbytes()) == (backing.data_ptr(), backing.nbytes())
    )
    storage = next(shared, None)
    tensor = torch._C._acc.create_empty_tensor((0,), twin.dtype) if into is None else into
    storage = _relabelled(backing) if storage is None else storage
    return _SET.redispatch(AS_ON_THE_CPU, tensor, storage, *_window(twin))


def _relabelled(backing):
    place = backing.data_ptr(), DEVICE, backing.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    storage.backing = backing
    return storage


def _window(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()
