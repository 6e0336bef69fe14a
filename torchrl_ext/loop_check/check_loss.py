"""``check_loss``: compare the gradients of two losses on the same networks.

``loss_gradients.py`` calls the losses, and ``loss_pairing.py`` says which of their parameters are
the same. This file shakes those, compares, and finds out what a difference depends on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor

from torchrl_ext.common.numbers import some
from torchrl_ext.common.rollouts import key_name, path_of
from torchrl_ext.loop_check.gradients import ParamGradients
from torchrl_ext.loop_check.loss_gradients import LossRunner
from torchrl_ext.loop_check.loss_pairing import Variable, pair_parameters, sync_targets
from torchrl_ext.loop_check.record import Loss
from torchrl_ext.loop_check.rows import after_step, named, tensors_by_key
from torchrl_ext.rules.objects import reachable

# The fraction of each weight that is kept, and the size of the noise. The first shrinks the
# networks, so that a tanh does not saturate. The next keep PPO's ratios near 1. The last take many
# out of the clip range, and are repeated since only some directions make a network and its target
# disagree.
_SHAKES = ((0.1, 0.05), (1, 0.01), *[(1, 0.1)] * 4, *[(1, 0.3)] * 14)
# A gradient below this fraction of the whole may be a zero that rounding has missed.
_NEGLIGIBLE = 1e-3

BothGradients = tuple[ParamGradients, ParamGradients]
"""Those of the loss, and those of the reference."""


@dataclass(frozen=True, repr=False)
class LossReport:
    """What :func:`check_loss` found. It is true if the losses agree."""

    networks: list[str] = field(default_factory=list)
    """The networks whose gradients differ, by their names in the loss."""
    inputs: list[str] = field(default_factory=list)
    """The keys of the batch that the difference depends on."""
    text: str = "the losses have the same gradients"

    @property
    def ok(self) -> bool:
        """Whether the losses agree."""
        return not self.networks

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<{self.text}>"


def check_loss(
    loss: Loss, reference: Loss, batch: TensorDictBase, *, rtol: float = 1e-3
) -> LossReport:
    """Check that ``loss`` has the gradients of ``reference``, such as a stock TorchRL loss.

    A loss of your own nearly always equals one of TorchRL's at some setting, such as with your new
    term's coefficient at 0. Losses that differ by a constant agree. A gradient that is not finite
    never does.

    **What it does.** A fresh batch hides faults: every ratio is 1, each target equals its network,
    and no episode may have ended. So each target network is set to the network that it follows,
    and the trained weights then get noise, 20 times. A quarter of the transitions are made to
    terminate, and another quarter are truncated. Every random draw starts from the same state, so
    that the two losses may sample in any order. Both losses, the batch, ``.grad`` and the random
    state end as they were.

    **What to pass.**

    - Build the reference on your own networks, just before the check. Give ``SACLoss`` and
      ``TD3Loss`` a list of your critics, since they reinitialise a single one, and give ``SACLoss``
      your alpha as ``alpha_init``. Their copies are paired with yours by value.
    - A target network may have any name, and may lag. It is a module that no gradient reaches,
      with the shapes of one that is trained. Of twin critics, it follows the nearer.
    - Match the reference's defaults. ``SACLoss``, ``TD3Loss`` and ``ClipPPOLoss`` use a smooth L1
      loss for the critic unless you ask for ``"l2"``.
    - Compare terms one by one if they have separate backward passes. An actor's term that also
      reaches the critics is harmless there, but differs from TorchRL's. Call
      ``requires_grad_(False)`` on the critics, build the reference, and compare the actor's terms.

    **Limits.**

    - The weights are shaken in place. Do not call it while a collector's thread runs the same
      networks.
    - Rewards and advantages are not changed. Use a batch that has both signs if your loss treats
      them apart.
    - Where a tanh saturates on a sampled action, correct formulas for its log-probability
      disagree. Such shakes are skipped, except the first, which shrinks the weights to a tenth. If
      that saturates too and the losses differ, the report says so.
    - Draws agree if they have the same size and distribution. Dropout within stacked critics does
      not.

    Args:
        loss: A module or function of a batch. It returns a tensor, a TensorDict or dict whose
            ``loss*`` terms are added up, or a pair of a tensor and a dict.
        reference: Another, built on the same networks. Each may have its own target networks.
        batch: At least 4 transitions, with every key that either loss reads.
        rtol: The relative difference that a parameter's two gradients may have.

    Returns:
        A report that is true if they agree, as is its ``ok``. Otherwise ``networks`` names those
        that differ, and ``inputs`` the keys that the difference depends on. Printed, it marks a key
        that moves your gradient and not the reference's as "only in the loss".

    Raises:
        ValueError: If the losses' networks cannot be paired, or all gradients are zero.

    Examples:
        >>> from torchrl.objectives import DQNLoss
        >>> from torchrl.envs import GymEnv
        >>> from torchrl.modules import MLP, QValueActor
        >>> env = GymEnv("CartPole-v1")
        >>> actor = QValueActor(MLP(4, 2), spec=env.action_spec)
        >>> huber = DQNLoss(actor, action_space="one_hot", loss_function="smooth_l1")
        >>> check_loss(huber, DQNLoss(actor, action_space="one_hot"), env.rollout(8)).ok
        False
    """
    _validate(loss, reference, batch, rtol)
    losses = [loss, reference]
    runner = LossRunner(losses)
    generator = torch.Generator().manual_seed(0)
    batch = _with_episode_ends(batch, reference)

    def gradients_on(batch: TensorDictBase) -> BothGradients:
        return runner.gradients(loss, batch), runner.gradients(reference, batch)

    with runner.restoring():
        ours, theirs = gradients_on(batch)
        variables = pair_parameters(losses, ours, theirs)
        _require_same_networks(variables, (ours, theirs), losses)
        # Only trained weights are shaken after this, so every target lags by the same amount.
        sync_targets(losses, ours | theirs)

        has_any_gradient = False
        for trial, (kept, size) in enumerate(_SHAKES):
            for variable in variables:
                variable.shake(kept, size, generator)
            gradients = gradients_on(batch)
            saturated = runner.saturated
            if saturated and trial > 0:
                continue  # correct losses disagree there
            if differing := _differing(variables, gradients, rtol):
                inputs = _inputs_that_matter(differing, gradients_on, batch, rtol)
                return _report(_by_network(differing, losses), gradients, inputs, saturated)
            has_any_gradient |= bool(_stacked(variables, gradients).any())
    if not has_any_gradient:
        raise ValueError(
            "every gradient of both losses is zero, so there is nothing to compare. Pass a batch "
            "whose advantages and masks are not all zero."
        )
    return LossReport()


def _validate(loss: object, reference: object, batch: object, rtol: float) -> None:
    if not (callable(loss) and callable(reference) and isinstance(batch, TensorDictBase)):
        raise TypeError(
            f"check_loss takes two callables and a TensorDict, got {type(loss).__name__}, "
            f"{type(reference).__name__}, {type(batch).__name__}. Pass the losses themselves, and "
            "not their results."
        )
    if batch.numel() < 4:
        raise ValueError(
            f"the batch has the shape {list(batch.shape)}, too small for each way in which an "
            "episode can end. Pass at least 4 transitions, and set the TensorDict's batch_size."
        )
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be between 0 and 1, got {rtol!r}.")


def _require_same_networks(
    variables: list[Variable], gradients: BothGradients, losses: Sequence[Loss]
) -> None:
    """Refuse a reference that was built on other networks, or on copies that have since parted."""
    only_ours, only_theirs, has_one_in_common = [], [], False
    for variable in variables:
        if not variable.is_trained_by(gradients[1]):
            only_ours.append(variable)
        elif not variable.is_trained_by(gradients[0]):
            only_theirs.append(variable)
        else:
            has_one_in_common |= not variable.may_be_tied_by_chance
    if not has_one_in_common:
        raise ValueError(
            "the two losses train no network in common, so there is nothing to compare. Build the "
            "reference on the loss's own modules just before the check, and detach neither result."
        )
    if only_ours and only_theirs:
        ours = some(list(_by_network(only_ours, losses)))
        theirs = some(list(_by_network(only_theirs, losses)))
        raise ValueError(
            f"only the loss trains {ours}, and only the reference trains {theirs}. Their values "
            "differ, so they cannot be paired. Build the reference just before the check, with a "
            "list of your critics (TorchRL reinitialises a single one), and with your alpha as "
            "alpha_init."
        )


def _with_episode_ends(batch: TensorDictBase, reference: Loss) -> TensorDictBase:
    """Return a copy in which every fourth transition terminates, and the next is truncated."""
    phase = torch.arange(batch.numel()).reshape(batch.shape) % 4
    ends = {"terminated": phase == 0, "truncated": phase == 1, "done": phase <= 1}
    keys = getattr(reference, "tensor_keys", None)
    batch = batch.detach().clone()
    for name, rows in ends.items():
        renamed = path_of(getattr(keys, name, name))[-1]
        for key, flag in named(after_step(tensors_by_key(batch)), name, renamed).items():
            batch.set(key, flag.masked_fill(expand_as_right(rows.to(flag.device), flag), 1))
    return batch


def _stacked(variables: list[Variable], gradients: BothGradients) -> Tensor:
    """The loss's and the reference's gradient for these variables, as ``[2, numbers]``."""
    ours, theirs = gradients
    pairs = [
        torch.stack([variable.gradient(ours), variable.gradient(theirs)]) for variable in variables
    ]
    return torch.cat(pairs, 1)


def _differing(variables: list[Variable], gradients: BothGradients, rtol: float) -> list[Variable]:
    floor = _NEGLIGIBLE * _stacked(variables, gradients)[1].nan_to_num(0, 0, 0).norm()
    differing = []
    for variable in variables:
        ours, theirs = _stacked([variable], gradients)
        if not _is_within(ours - theirs, rtol * (theirs.norm() + floor)):
            differing.append(variable)
    return differing


def _is_within(difference: Tensor, tolerance: Tensor) -> bool:
    """False if it is not finite."""
    return bool(difference.isfinite().all() & (difference.norm() <= tolerance))


def _inputs_that_matter(
    variables: list[Variable],
    gradients_on: Callable[[TensorDictBase], BothGradients],
    batch: TensorDictBase,
    rtol: float,
) -> dict[str, str]:
    """Change each key in turn. Return those that move the difference, with who reads them."""

    def measure(batch: TensorDictBase) -> Tensor:
        return _stacked(variables, gradients_on(batch)).nan_to_num(1, 1, 1)

    before = measure(batch)
    tolerance = rtol * (before[0] - before[1]).norm() + 1e-6 * before.norm()
    readers = {(False, True): " (only in the reference)", (True, False): " (only in the loss)"}
    inputs = {}
    for key, tensor in tensors_by_key(batch).items():
        # Another row's value is a valid one. A constant, such as CartPole's reward, is halved.
        changed = tensor.roll(1, batch.batch_dims - 1)
        if tensor.is_floating_point() and changed.equal(tensor):
            changed = tensor / 2
        ours, theirs = measure(batch.copy().set(key, changed)) - before
        if not _is_within(ours - theirs, tolerance):
            inputs[key_name(key)] = readers.get((bool(ours.any()), bool(theirs.any())), "")
    return inputs


def _by_network(variables: list[Variable], losses: Sequence[Loss]) -> dict[str, list[Variable]]:
    """Group by the attribute or variable that holds each, in the loss or else in the reference."""
    ours, theirs = map(_network_names, losses)
    all_names = theirs | ours
    groups: dict[str, list[Variable]] = {}
    # Equal biases of several networks are one variable. They come last, and are left out if one of
    # their networks differs anyway.
    for variable in sorted(variables, key=lambda variable: len(variable.slots)):
        params = variable.params & ours.keys() or variable.params
        names = sorted({all_names[param] for param in params})
        if len(names) == 1 or groups.keys().isdisjoint(names):
            groups.setdefault(" or ".join(names), []).append(variable)
    return groups


def _network_names(loss: Loss) -> dict[Tensor, str]:
    """For each trainable parameter, the start of its path that tells the networks apart."""
    paths: dict[Tensor, list[str]] = {}
    for path, value in reachable(getattr(loss, "__self__", loss)):
        if isinstance(value, Tensor) and value.requires_grad:
            paths.setdefault(value, path.split("."))
    # Go past a holder of them all, such as "agent", but stop short of "layer.weight".
    levels = zip(*paths.values(), strict=False)
    shared_levels = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    longest = max(map(len, paths.values()), default=0)
    depth = max(1, min(shared_levels + 1, longest - 2))
    return {param: ".".join(path[:depth]) for param, path in paths.items()}


def _report(
    networks: dict[str, list[Variable]],
    gradients: BothGradients,
    inputs: dict[str, str],
    saturated: bool,
) -> LossReport:
    # On one line, since pytest escapes a repr's line breaks.
    parts = [
        f"{name}: {_describe(*_stacked(variables, gradients))}"
        for name, variables in networks.items()
    ]
    listed = ", ".join(map("".join, inputs.items()))
    parts.append(f"the difference depends on {listed or 'no input'}")
    if saturated:
        parts.append("a tanh saturates on the sampled actions, which may be the cause")
    return LossReport(list(networks), list(inputs), f"the losses differ in {'; '.join(parts)}")


def _describe(ours: Tensor, theirs: Tensor) -> str:
    """Say how the loss's gradient for a network differs from the reference's."""
    for who, gradient in (("the loss", ours), ("the reference", theirs)):
        if not gradient.isfinite().all():
            return f"{who} gives it a gradient that is not finite"
        if not gradient.any():
            return f"{who} gives it no gradient"
    size = ours.norm() / theirs.norm()
    cosine = torch.cosine_similarity(ours, theirs, 0)
    return f"{size:.4g} times the reference's gradient, at cosine {cosine:.4f}"
