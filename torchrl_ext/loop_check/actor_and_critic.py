"""Tell the actor from the critic within any loss, by what moves them, and not by their names."""

from collections.abc import Iterable

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import Key
from torchrl_ext.common.tensors import addresses, has_values
from torchrl_ext.loop_check.forward_log import ForwardLog
from torchrl_ext.loop_check.gradients import gradients_of, reached
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import tensors_by_key
from torchrl_ext.loop_check.stored_returns import target_key
from torchrl_ext.rules.objects import objects_in

_FAR = 100  # so that the error changes its sign, also under a loss that saturates, as Huber's does


def signal_key(record: Record) -> Key:
    """Return what the critic learns from: the value target if there is one, or else the reward."""
    keys = tensors_by_key(record.minibatch)
    key = target_key(record, keys) or ("next", *record.key("reward"))
    applies_if(key in keys)
    return key


def far_apart(batch: TensorDictBase, keys: Iterable[Key]) -> tuple[TensorDictBase, TensorDictBase]:
    """Return two shallow copies, with far higher and with far lower values under ``keys``."""
    higher, lower = batch.copy(), batch.copy()
    for key in keys:
        higher.set(key, batch.get(key) + _FAR)
        lower.set(key, batch.get(key) - _FAR)
    return higher, lower


def output_gradients(log: ForwardLog) -> dict[int, Tensor]:
    """Return the objective's gradient for each network's output, by its index in ``log``."""
    return gradients_of(log.objective, {index: log.results[index].tensor for index in log.outputs})


@once_per_record
def critic_outputs(record: Record) -> dict[int, float]:
    """Find the critics' outputs, as those that a higher reward or target pulls one way in all rows.

    Returns:
        By its index in the probe's ``log``, 1 for an output that is pulled up, and -1 for down.
    """
    probe = probe_of(record)
    higher, lower = map(probe.logged, far_apart(probe.odd_batch, [signal_key(record)]))
    applies_if(higher.outputs == lower.outputs == probe.log.outputs)
    at_higher, at_lower = output_gradients(higher), output_gradients(lower)
    directions = {}
    for index in at_higher.keys() & at_lower.keys():
        # An update goes against the gradient.
        signs = set((at_lower[index] - at_higher[index]).sign().flatten().tolist()) - {0}
        if signs in ({1}, {-1}):
            directions[index] = signs.pop()
    return directions


@once_per_record
def actor_params(record: Record) -> set[Tensor]:
    """Return the loss's parameters that decide the action, and get a gradient."""
    probe = probe_of(record)
    actor = getattr(record.loss, "actor_network", record.policy)
    # By their memory, since a TorchRL loss holds views of its networks' parameters.
    in_actor = addresses(filter(has_values, objects_in(actor, Tensor)))
    learning = reached(probe.gradients(probe.log.objective))
    return {param for param in learning if param.data_ptr() in in_actor}
