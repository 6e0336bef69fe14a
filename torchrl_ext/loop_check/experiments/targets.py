"""A target network follows its network, whole, at a pace that can keep up."""

import gc
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate, TargetNetUpdater

from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.tensors import params_of
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.preconditions import applies_if, wait_until
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.settings import UPDATES
from torchrl_ext.loop_check.stages import TARGET_NETWORKS, Findings
from torchrl_ext.loop_check.target_networks import (
    bootstrapped_tensors,
    history,
    lagging_pairs,
    networks_of,
    target_pairs,
)
from torchrl_ext.rules.targets import LONGEST_INTERVAL, slow, too_slow

NEVER_UPDATED = TARGET_NETWORKS.fault(
    "target never updated",
    meaning="A target network keeps its first weights after an update was due.",
    so="the loss bootstraps from the first weights for ever.",
    fix="Step its updater after each update, or copy into it in place. On a trainer, give "
    "target_net_updater=SoftUpdate(loss, tau=...), built on this same loss.",
)
PARTLY_UPDATED = TARGET_NETWORKS.fault(
    "target partly updated",
    meaning="Some tensors of a target network follow their network, and others do not.",
    so="the target is a mixture of old and new that no network ever was.",
    fix="Update every weight, and copy buffers such as BatchNorm's running statistics too. Build "
    "a TorchRL updater after unfreezing weights: it leaves frozen ones out.",
)
NO_LAG = TARGET_NETWORKS.fault(
    "target is the network",
    meaning="A target network shares weights with its network, or copies it at nearly every "
    "update.",
    so="the loss chases a target that moves with every step, as if there were none.",
    fix="Make the target with copy.deepcopy, and move it by tau of about 0.005, or copy it every "
    "few hundred updates. SoftUpdate's eps is 1 - tau: the share that is kept.",
)
MOVES_WRONGLY = TARGET_NETWORKS.fault(
    "target moves wrongly",
    meaning="A target network moves, but not towards its network, or by more than its updater's "
    "tau.",
    so="it is not the average of past weights that the algorithm needs.",
    fix="Step it in one place, as target = (1 - tau) * target + tau * source, and keep its weights "
    "out of every optimizer.",
)
TOO_SLOW = TARGET_NETWORKS.fault_of(
    slow,
    meaning="A target network lags so far that it can hardly follow within the run.",
    fix="Step a SoftUpdate after every update. At a long interval, use a HardUpdate.",
)
OTHER_START = TARGET_NETWORKS.fault(
    "target starts elsewhere",
    meaning="Before the first update, a target network differs from its network.",
    so="the first targets come from an unrelated network.",
    fix="Load or initialise the weights before you build the loss and its updater, or copy them "
    "to the target afterwards.",
)
UNUSED = TARGET_NETWORKS.fault(
    "target network unused",
    meaning="The loss has a target network, and bootstraps from the trained one.",
    so="the loss chases a target that moves with every step, as if there were none.",
    fix="Take the next state's value from the target network, and the prediction from the trained "
    "one.",
)

_NEARLY_A_COPY = 0.85  # a tau above it leaves no lag to speak of


class TargetNetwork(NamedTuple):
    """The tensors of one target network that should lag, and the trained ones that they follow."""

    targets: list[Tensor]
    sources: list[Tensor]


def _target_networks(record: Record) -> dict[str, TargetNetwork]:
    """By their names. There must be one."""
    networks: dict[str, TargetNetwork] = defaultdict(lambda: TargetNetwork([], []))
    for pair in lagging_pairs(record).values():
        networks[pair.network].targets.append(pair.target)
        networks[pair.network].sources.append(pair.source)
    applies_if(networks)
    return networks


@once_per_record
def _updaters(record: Record) -> list[TargetNetUpdater]:
    """TorchRL's updaters of this loss. They refer to it, and nothing need refer to them."""
    holders = gc.get_referrers(*modules_of(record.loss)[:1])
    holders += gc.get_referrers(*(holder for holder in holders if type(holder) is dict))
    return [
        holder
        for holder in holders
        if issubclass(type(holder), TargetNetUpdater) and holder.loss_module is record.loss
    ]


@TARGET_NETWORKS.experiment("they follow")
def targets_follow(record: Record) -> Findings:
    """Compare each tensor of a target network with its first value.

    All should have moved, once their network has and an update was due. If none has, nothing steps
    the updater. If only some have, the update leaves the others out.
    """
    for name, (targets, sources) in _target_networks(record).items():
        wait_until(record.updates >= 4, f"only {record.age} were made")
        if record.moved(targets):
            left = _left_behind(record, name)
            yield from PARTLY_UPDATED.in_tensors(left, "of its tensors have not followed")
        else:
            wait_until(record.moved(sources), "nothing has been learnt")
            _wait_until_due(record, targets)
            yield NEVER_UPDATED(
                f"{name} is unchanged after {record.age}, and its network has moved"
            )


def _wait_until_due(record: Record, targets: list[Tensor]) -> None:
    """Put the experiment off while a long interval could explain why ``targets`` have not moved."""
    if record.moved(lagging_pairs(record)):
        return  # another target network has had its turn
    wait_until(not record.settings.paces_target, "its interval is not over")
    for updater in _updaters(record):
        if isinstance(updater, HardUpdate):  # it may be stepped per update, or per rollout
            steps = min(record.updates, record.learning_rollouts)
            interval = updater.value_network_update_interval
            wait_until(steps > 2 * interval, "its interval is not over")
            return
        # A small step is of no use unless it is frequent.
        if getattr(updater, "eps", 0) > 0.5 and (record.updates >= UPDATES or record.has_ended):
            return
    if record.settings.may_change_later(targets):
        longest_wait = record.settings.short_run if record.has_ended else 2 * LONGEST_INTERVAL
        why = f"a target has not moved in {record.age}, but your own code may update it later"
        wait_until(record.updates > longest_wait, why)


def _left_behind(record: Record, network: str) -> list[str]:
    """Name the tensors of a target network that stand still, though their sources change."""
    names = []
    for pair in target_pairs(record):
        # Of the buffers only running statistics must follow: a noisy layer's are drawn anew.
        must_follow = pair.network == network and (pair.lags or "running_" in pair.name)
        if must_follow and record.moved([pair.source]) and not record.moved([pair.target]):
            names.append(pair.name)
    return names


@TARGET_NETWORKS.experiment("they lag as a Polyak average or a copy does")
def targets_lag(record: Record) -> Findings:
    """Fit ``target += tau * (source - target)`` to each target network's first moves.

    It should start as a copy with memory of its own, and fit with its updater's tau. A tau near 1
    at every update leaves no lag, and a tiny one at long intervals cannot keep up.
    """
    yield from _check_not_shared(record)
    for name, (targets, sources) in _target_networks(record).items():
        source, target = history(record, sources), history(record, targets)
        gap = (source[0] - target[0]).norm() / source[0].norm()
        if record.is_fresh and gap > 0.01:
            yield OTHER_START(
                f"before the first update, {name} differed from its network by {100 * gap:.3g}%"
            )
        if not _left_behind(record, name):
            yield from _check_pace(record, name, _fit_pace(source, target))


def _check_not_shared(record: Record) -> Findings:
    for pair in target_pairs(record):
        if pair.is_shared and pair.source.requires_grad:
            yield NO_LAG(
                f"{pair.network} shares trained tensors with its network, such as {pair.name}"
            )
    if is_built_in(record.loss):
        return
    # The user's loss may hold its network under a second name, where a copy was meant.
    first_names: dict[tuple[object, ...], str] = {}
    for name, network in networks_of(record).items():
        if "." in name:  # a part of a network, such as an encoder, may well be shared
            continue
        params = params_of(network)
        first = first_names.setdefault((type(network), *map(id, params)), name)
        if first != name and bootstrapped_tensors(record).issuperset(params):
            yield NO_LAG(f"{name} and {first} are the same network, and the target shares it")


class Pace(NamedTuple):
    """A fit of a target network's moves. The best fit is the smallest.

    Attributes:
        error: The fraction of the moves' size that the fit leaves unexplained.
        tau: The fraction of the way to its network that the target goes in one move.
        moves: After how many of the ``updates`` it moved.
    """

    error: float
    tau: float
    moves: int
    updates: int


def _fit_pace(source: Tensor, target: Tensor) -> Pace:
    """Both are ``[updates, numbers]``."""
    moved = target.diff(dim=0).any(-1)
    applies_if(moved.any() and source.isfinite().all())
    before, after = target[:-1][moved], target[1:][moved]
    move = after - before
    rounding = 1e-7 * after.norm()

    def fit(aim: Tensor) -> Pace:
        way = aim[moved] - before
        tau = (way * move).sum() / way.square().sum().clamp_min(1e-30)
        error = ((move - tau * way).norm() - rounding) / move.norm()
        return Pace(float(error), float(tau), int(moved.sum()), len(moved))

    return min(fit(source[1:]), fit(source[:-1]))  # it may move after the update, or before


def _check_pace(record: Record, name: str, pace: Pace) -> Findings:
    error, tau, moves, updates = pace
    settings = record.settings
    if error > 0.5 or not 0 < tau < 1.01:
        yield MOVES_WRONGLY(
            f"{name} moved {moves} times, and not towards its network (tau = {tau:.3g})"
        )
        return
    # A whole copy at every second update is still a lag that someone may have chosen.
    too_often = 0.75 * updates if tau >= 0.9999 else updates / 2 - 1
    if error < 0.01 and tau > _NEARLY_A_COPY and moves >= max(too_often, 4):
        yield NO_LAG(
            f"{name} goes {100 * tau:.4g}% of the way to its network in one step (tau = "
            f"{tau:.4g}), after {moves} of {updates} updates"
        )
    taus = [1 - updater.eps if type(updater) is SoftUpdate else 1 for updater in _updaters(record)]
    asked = max(taus, default=1)
    if error < 0.1 and tau > 1.5 * asked and not settings.paces_target:  # two steps give nearly 2
        yield MOVES_WRONGLY(
            f"{name} moves by tau = {tau:.3g} in an update, and SoftUpdate has {asked:.3g}"
        )
    rate = record.updates / max(record.transitions - record.transitions_at_first_update, 1)
    planned = record.updates + rate * max(settings.total - settings.collected(), 0)
    if evidence := too_slow(tau, updates // moves, planned):
        yield TOO_SLOW(evidence)


@TARGET_NETWORKS.experiment("the loss uses them")
def targets_are_used(record: Record) -> Findings:
    """Call the copy, and see which tensors its results are computed from.

    If it bootstraps, some should be a target network's. If none is, it takes the next state's value
    from the trained network.
    """
    name = next(iter(_target_networks(record)))
    applies_if(bootstrapped_tensors(record))
    if probe_of(record).log.sources.isdisjoint(lagging_pairs(record)):
        yield UNUSED(f"the loss bootstraps from the trained network, and never runs {name}")
