"""A target network follows its network, whole, at a pace that can keep up."""

import gc
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate, TargetNetUpdater

from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.numbers import some
from torchrl_ext.loop.recognise import is_known
from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import UPDATES, Record
from torchrl_ext.loop_check.stages import TARGET_NETWORKS, Findings, applies_if, wait_until
from torchrl_ext.loop_check.target_networks import (
    history,
    networks_of,
    params_of,
    read_ahead,
    target_pairs,
)
from torchrl_ext.rules.parts import Pair
from torchrl_ext.rules.targets import LONGEST_INTERVAL, too_slow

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
ASTRAY = TARGET_NETWORKS.fault(
    "target moves wrongly",
    meaning="A target network moves, but not towards its network, or by more than its updater's "
    "tau.",
    so="it is not the average of past weights that the algorithm needs.",
    fix="Step it in one place, as target = (1 - tau) * target + tau * source, and keep its weights "
    "out of every optimizer.",
)
TOO_SLOW = TARGET_NETWORKS.fault(
    "target too slow",
    meaning="A target network lags so far that it can hardly follow within the run.",
    so="values spread backwards far too slowly.",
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


def _networks(record: Record) -> dict[str, list[Pair]]:
    """The tensors that should lag behind trained ones, by the name of their target network."""
    networks: dict[str, list[Pair]] = defaultdict(list)
    for pair in record.once(target_pairs):
        if pair.lags:
            networks[pair.network].append(pair)
    applies_if(networks)
    return networks


def _updaters(record: Record) -> list[TargetNetUpdater]:
    """TorchRL's updaters of this loss. They refer to it, and nothing need refer to them."""
    holders = gc.get_referrers(*modules_of(record.loss)[:1])
    holders += gc.get_referrers(*(holder for holder in holders if type(holder) is dict))
    updaters = [holder for holder in holders if issubclass(type(holder), TargetNetUpdater)]
    return [updater for updater in updaters if updater.loss_module is record.loss]


@TARGET_NETWORKS.experiment("they follow")
def follows(record: Record) -> Findings:
    """Each tensor of a target network has moved, once its network has and an update was due."""
    for name, pairs in _networks(record).items():
        wait_until(record.updates >= 4, f"only {record.age} were made")
        targets = [pair.target for pair in pairs]
        if not record.moved(targets):
            wait_until(record.moved(pair.source for pair in pairs), "nothing has been learnt")
            _wait_until_due(record, targets)
            yield NEVER_UPDATED(
                f"{name} is unchanged after {record.age}, and its network has moved"
            )
        elif left := _left_behind(record, name):
            yield PARTLY_UPDATED(f"{len(left)} of its tensors have not followed ({some(left)})")


def _wait_until_due(record: Record, targets: list[Tensor]) -> None:
    if record.moved(pair.target for pair in record.once(target_pairs) if pair.lags):
        return  # another target network has had its turn
    wait_until(not record.intent.paces_target, "its interval is not over")
    for updater in record.once(_updaters):
        if isinstance(updater, HardUpdate):  # it steps per update, or per rollout
            steps = min(record.updates, record.learning_rollouts)
            wait_until(
                steps > 2 * updater.value_network_update_interval, "its interval is not over"
            )
            return
        # A small step is of no use unless it is frequent.
        if getattr(updater, "eps", 0) > 0.5 and (record.updates >= UPDATES or record.has_ended):
            return
    if record.intent.may_change_later(targets):
        patience = record.intent.short_run if record.has_ended else 2 * LONGEST_INTERVAL
        why = f"a target has not moved in {record.age}, but your own code may update it later"
        wait_until(record.updates > patience, why)


def _left_behind(record: Record, network: str) -> list[str]:
    """Name the tensors of a target network that stand still, though their sources change."""
    pairs = [pair for pair in record.once(target_pairs) if pair.network == network]
    moved = record.moved(tensor for pair in pairs for tensor in (pair.source, pair.target))
    # Of the buffers only running statistics must follow: a noisy layer's are drawn anew.
    return [
        pair.name
        for pair in pairs
        if (pair.lags or "running_" in pair.name)
        and pair.source in moved
        and pair.target not in moved
    ]


class Pace(NamedTuple):
    """A fit of ``target += tau * (source - target)``. ``error`` is the share that it leaves."""

    error: float
    tau: float
    moves: int
    updates: int


def _pace(source: Tensor, target: Tensor) -> Pace:
    step = target.diff(dim=0)
    moves, fits = step.any(-1), []
    applies_if(moves.any() and source.isfinite().all())
    for aim in (source[1:], source[:-1]):  # the target may step before the update, or after
        way, made = (aim - target[:-1])[moves], step[moves]
        tau = (way * made).sum() / way.square().sum().clamp_min(1e-30)
        rounding = 1e-7 * target[1:][moves].norm()
        error = ((made - tau * way).norm() - rounding) / made.norm()
        fits.append(Pace(float(error), float(tau), int(moves.sum()), len(moves)))
    return min(fits)


@TARGET_NETWORKS.experiment("they lag as a Polyak average or a copy does")
def lags(record: Record) -> Findings:
    """A target starts as a copy, and then moves towards its network, neither at once nor never."""
    yield from _shared(record)
    for name, pairs in _networks(record).items():
        source = history(record, [pair.source for pair in pairs])
        target = history(record, [pair.target for pair in pairs])
        if record.is_fresh and (gap := (source - target)[0].norm() / source[0].norm()) > 0.01:
            yield OTHER_START(
                f"before the first update, {name} differed from its network by {100 * gap:.3g}%"
            )
        if not _left_behind(record, name):
            yield from _judge_pace(record, name, _pace(source, target))


@TARGET_NETWORKS.experiment("the loss uses them")
def used(record: Record) -> Findings:
    """A loss that bootstraps computes something from a target network, if it has any."""
    name, probe = next(iter(_networks(record))), record.once(Probe)
    applies_if(record.once(read_ahead))
    targets = {pair.target for pair in record.once(target_pairs) if pair.lags}
    if all(targets.isdisjoint(result.sources) for result in probe.on_odd_batch.results):
        yield UNUSED(f"the loss bootstraps from the trained network, and never runs {name}")


def _shared(record: Record) -> Findings:
    for pair in record.once(target_pairs):
        if pair.is_shared and pair.source.requires_grad:
            yield NO_LAG(
                f"{pair.network} shares trained tensors with its network, such as {pair.name}"
            )
    if is_known(record.loss):
        return
    # The user's loss may hold its network under a second name, where a copy was meant.
    names: dict[tuple[object, ...], str] = {}
    for name, network in networks_of(record).items():
        params = params_of(network)
        first = name if "." in name else names.setdefault((type(network), *map(id, params)), name)
        if first != name and record.once(read_ahead).issuperset(params):
            yield NO_LAG(f"{name} and {first} are the same network, and the target shares it")


def _judge_pace(record: Record, name: str, pace: Pace) -> Findings:
    error, tau, moves, updates = pace
    if error > 0.5 or not 0 < tau < 1.01:
        yield ASTRAY(f"{name} moved {moves} times, and not towards its network (tau = {tau:.3g})")
        return
    # A whole copy at every second update is still a lag that someone may have chosen.
    too_often = 0.75 * updates if tau >= 0.9999 else updates / 2 - 1
    if error < 0.01 and tau > 0.85 and moves >= max(too_often, 4):
        yield NO_LAG(
            f"{name} goes {100 * tau:.4g}% of the way to its network in one step (tau = "
            f"{tau:.4g}), after {moves} of {updates} updates"
        )
    taus = [
        1 - updater.eps if type(updater) is SoftUpdate else 1 for updater in record.once(_updaters)
    ]
    asked = max(taus, default=1)
    if error < 0.1 and tau > 1.5 * asked and not record.intent.paces_target:
        yield ASTRAY(
            f"{name} moves by tau = {tau:.3g} in an update, and SoftUpdate has {asked:.3g}"
        )
    rate = record.updates / max(record.transitions - record.transitions_at_first_update, 1)
    planned = record.updates + rate * max(record.intent.total - record.intent.collected(), 0)
    if evidence := too_slow(tau, updates // moves, planned):
        yield TOO_SLOW(evidence)
