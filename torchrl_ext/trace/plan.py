"""Decide which recorded steps a tape repeats, and where their results go.

These are a compiler's usual passes: dead code elimination, constant folding and the reuse of
memory. They work on the identities of storages, and run nothing.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import UntypedStorage

from torchrl_ext.host.operators import aten
from torchrl_ext.trace.record import Operation, PythonFallback, TensorRef, Uses, draws, memory_of


def without_dead_steps(steps: list[Operation], outputs: set[int]) -> list[Operation]:
    """Drop the steps that reach neither ``outputs``, a guard, the generator nor outside memory."""
    made = memory_of(Uses(steps).made)
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        writes = memory_of(step.writes)
        is_dead = writes and writes <= made and writes.isdisjoint(wanted)
        if not is_dead or _is_impure(step):
            wanted |= memory_of(step.reads)
            kept.append(step)
    return kept[::-1]


def without_constants(
    steps: list[Operation], varying: set[int]
) -> tuple[list[Operation], set[int]]:
    """Drop the steps that give the same every time. Their results stay in use as recorded.

    Args:
        steps: The steps of a call.
        varying: The memory that cannot stay: the outputs, and all that the call has overwritten.

    Returns:
        The other steps, and the memory of the constants.
    """
    constants: set[int] = set()
    kept = []
    for step in steps:
        results = memory_of(step.made)
        # A backward pass starts from ones_like, which reads only the shape of the loss.
        has_fixed_inputs = step.op is aten.ones_like.default or memory_of(step.reads) <= constants
        if results and has_fixed_inputs and results.isdisjoint(varying) and not _is_impure(step):
            constants |= results
        else:
            kept.append(step)
    return kept, constants


def allocate(
    steps: list[Operation], inputs: Iterable[TensorRef], kept: set[int]
) -> dict[int, UntypedStorage]:
    """Give the inputs and what the steps make a storage, which is reused after its last use.

    Args:
        steps: The steps of a tape.
        inputs: The inputs that they read.
        kept: The memory that is still needed after the last step.

    Returns:
        The tape's storage for each recorded memory.
    """
    last_use: dict[int, int] = {}
    for index, step in enumerate(steps):
        last_use |= dict.fromkeys(memory_of(step.reads + step.made) - kept, index)
    storages = {ref.memory: _new_storage(ref) for ref in inputs}
    spare: dict[Hashable, list[UntypedStorage]] = defaultdict(list)
    for index, step in enumerate(steps):
        own = [ref for ref in step.reads if ref.memory in storages] + step.made
        spent = {ref.memory: ref for ref in own if last_use.get(ref.memory) == index}
        # A result takes the place of a spent input if it can, since that is in the cache.
        if reused := _overwritable(step, spent):
            storages[step.made[0].memory] = storages[spent.pop(reused.memory).memory]
        for ref in step.made:
            if ref.memory not in storages:
                free = spare[_size_and_device(ref)]
                storages[ref.memory] = free.pop() if free else _new_storage(ref)
        for memory, ref in spent.items():
            spare[_size_and_device(ref)].append(storages[memory])
    return storages


def _is_impure(step: Operation) -> bool:
    """Whether it reads or leaves more than its tensors show."""
    return draws(step.op) or isinstance(step.op, PythonFallback)


def _new_storage(ref: TensorRef) -> UntypedStorage:
    return UntypedStorage(ref.storage.nbytes(), device=ref.storage.device)


def _size_and_device(ref: TensorRef) -> tuple[int, torch.device]:
    return ref.storage.nbytes(), ref.storage.device


def _overwritable(step: Operation, spent: dict[int, TensorRef]) -> TensorRef | None:
    """A spent input that an elementwise step reads only in the very layout of its result."""
    if torch.Tag.pointwise not in step.op.tags or len(step.made) != 1:
        return None
    layout = _layout(step.made[0])
    unlike = memory_of(ref for ref in step.reads if _layout(ref) != layout)
    free = spent.keys() - unlike
    return next((ref for ref in step.reads if ref.memory in free), None)


def _layout(ref: TensorRef) -> object:
    return ref.window, ref.dtype, _size_and_device(ref)
