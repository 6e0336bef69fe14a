"""Make an eager call under the recorder, and tell whether a tape could do all that it did.

``traced`` uses this for the call that a tape is made from, and for some checks of that tape.
"""

import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.record import Record, TensorRef, Untraceable, Uses, memory_of
from torchrl_ext.trace.recorder import recording
from torchrl_ext.trace.recurrent import recorded_whole
from torchrl_ext.trace.state import PythonState
from torchrl_ext.trace.tape import Tensors, Values, as_tensor
from torchrl_ext.trace.trial import Snapshot, is_same

Inputs = Mapping[Any, Tensor | np.ndarray]
Call = Callable[[Inputs], Tensors]

# A larger tensor is a data set. It is compared only if a tape writes to it.
MAX_BYTES_COMPARED = 2**24

ENTANGLED = (
    "it changes an input in place that is not contiguous, or shares its memory with another. "
    "Clone that input first"
)


class RecordedCall(NamedTuple):
    """One eager call: its record, its inputs as the record knows them, and its results."""

    record: Record
    inputs: list[TensorRef]
    outputs: Tensors


def record_call(
    call: Call, inputs: Inputs, state: PythonState, trained: Sequence[Tensor]
) -> RecordedCall:
    """Make ``call(inputs)`` under the recorder, with all the effects that it has without one.

    Args:
        call: The function.
        inputs: Its argument.
        state: What else it can read.
        trained: The parameters to which it gives gradients.
    """
    given = as_tensors(inputs.values())
    # The tape tells inputs by their memory, so each needs its own.
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
    refs = map_nested(Tensor, TensorRef, copies)
    watched = comparable(state).values()
    before = Snapshot(watched, {CPU, *(tensor.device for tensor in [*watched, *given])})
    with recording() as record, recorded_whole(state.objects, record):
        outputs = call(dict(zip(inputs, copies, strict=True)))
    written = memory_of(Uses(record.steps).changes)
    changed = [
        index
        for index, (new, old) in enumerate(zip(copies, given, strict=True))
        # A write may be undone within the call, or be made where the recorder cannot see it.
        if new.shape == old.shape and (refs[index].memory in written or not is_same(new, old))
    ]
    if is_entangled(given, changed):  # the copies have made it another call
        before.restore()
        drop_gradients(trained)
        record.problem = ENTANGLED
        return RecordedCall(record, refs, call(inputs))
    for index in changed:
        given[index].copy_(copies[index])
    return RecordedCall(record, refs, outputs)


def refuse_inputs(inputs: Inputs) -> None:
    """Raise ``Untraceable`` if a tape could not take these inputs."""
    for tensor in as_tensors(inputs.values()):
        if tensor.requires_grad:
            raise Untraceable("its input carries a gradient. Detach it")
        TensorRef(tensor)  # which raises for a tensor that is not dense


def refuse_side_effects(record: Record, state: PythonState, trained: Sequence[Tensor]) -> None:
    """Raise ``Untraceable`` if the call just recorded has done what a tape could not do again."""
    if record.problem is not None:
        raise Untraceable(record.problem)
    if not state.unchanged():
        raise Untraceable(
            f"each call changes its Python attributes, such as {state.what_changed()}. "
            "Change a buffer in place instead"
        )
    if not trained:
        return
    known = {id(param.untyped_storage()) for param in (*trained, *state.trainable)}
    for memory in record.differentiated.keys() - known:
        other = record.differentiated[memory]
        if not other.is_leaf or other.grad is not None:
            raise Untraceable(
                "gradients reach a tensor that the optimizer does not hold. Detach that tensor"
            )


def is_entangled(inputs: Values, written: Iterable[int]) -> bool:
    """Whether a write to one of these inputs may do otherwise than one to a contiguous copy.

    ``written`` has the positions of the inputs that are written to.
    """
    for index in written:
        others = as_tensors(inputs)
        tensor = others.pop(index)
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        storages = map(Tensor.untyped_storage, others)
        is_shared = any(start - other.nbytes() < other.data_ptr() < end for other in storages)
        if is_shared or not tensor.is_contiguous():
            return True
    return False


def as_tensors(values: Iterable[Tensor | np.ndarray]) -> list[Tensor]:
    """Tensors on the memory of ``values``."""
    return [as_tensor(value) for value in values]


def comparable(state: PythonState) -> dict[str, Tensor]:
    """The watched tensors that are worth a copy, by their paths."""
    return {
        state.path_of(tensor): tensor.detach()
        for tensor in state.tensors
        if not tensor.is_meta and tensor.nbytes <= MAX_BYTES_COMPARED
    }


def other_generators() -> Hashable:
    """The states of Python's and NumPy's global generators."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def drop_gradients(params: Iterable[Tensor]) -> None:
    """Leave these parameters without a gradient."""
    for param in params:
        param.grad = None
