"""Every gradient reaches exactly one step, downhill, and every parameter gets its steps."""

from collections import Counter
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor

from torchrl_ext.common.numbers import some
from torchrl_ext.loop.recognise import is_known
from torchrl_ext.loop_check.experiments.objective import WRONG_SIGN
from torchrl_ext.loop_check.probe import Probe, reached
from torchrl_ext.loop_check.record import Record, lasting, learning_rate, note
from torchrl_ext.loop_check.recording import Recording
from torchrl_ext.loop_check.rows import count_of, leaves
from torchrl_ext.loop_check.stages import STEPS, Fault, Findings, applies_if, wait_until
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.objects import objects_in

LEFT_OUT = STEPS.fault(
    "weights in no optimizer",
    meaning="Trainable weights get a gradient, and no optimizer has them.",
    so="they are never trained.",
    fix="Build the optimizer from loss.parameters(), after the loss: some losses copy their "
    "networks, and SAC's has a temperature. To freeze a weight, call requires_grad_(False).",
)
NO_GRADIENT = STEPS.fault(
    "no gradient",
    meaning="Trainable weights take part in the loss, and get no gradient.",
    so="that part of the network never learns.",
    fix="Look between it and the loss for detach(), no_grad(), argmax, sample() in place of "
    "rsample(), a clamp that always acts or a coefficient of 0. To freeze a weight, call "
    "requires_grad_(False).",
)
STUCK = STEPS.fault(
    "weights never move",
    meaning="Weights have a gradient and a learning rate, and stay as they were.",
    so="the optimizer does not train them.",
    fix="Call backward(), step() and zero_grad() in that order, for every optimizer. A trainer "
    "sums only the entries whose names start with 'loss', or those in loss_components. Check that "
    "nothing overwrites the weights, and that the gradients are not clipped to 0.",
)
TWICE = STEPS.fault(
    "weights stepped twice",
    meaning="A weight is listed twice in an optimizer, or is stepped twice on one gradient.",
    so="each update steps them twice, as if with a higher learning rate.",
    fix="List each parameter once, in one optimizer, and call step() once for each backward().",
)
ACCUMULATES = STEPS.fault(
    "gradients accumulate",
    meaning="Steps are made on gradients that were not zeroed after an earlier step.",
    so="every step also follows all the earlier minibatches' gradients.",
    fix="Call optimizer.zero_grad() once for every optimizer.step().",
)
DISCARDED = STEPS.fault(
    "gradients discarded",
    meaning="The gradients of many backward passes are cleared before any step.",
    so="those minibatches teach nothing.",
    fix="Call zero_grad() only after a step, and not between the backward passes that it is to "
    "add up, or between backward() and step().",
)
UPHILL = STEPS.fault(
    "steps go uphill",
    meaning="The optimizer moves the weights along the gradient.",
    so="each update increases the loss.",
    fix="Keep the learning rate positive, also in a schedule.",
)
UNDONE = STEPS.fault(
    "weights overwritten",
    meaning="Between steps, something moves the weights back towards their first values.",
    so="what the optimizer has learnt is lost.",
    fix="Copy or average from the trained network into the target or the collector's policy, and "
    "not the other way.",
)
FORGETS = STEPS.fault(
    "optimizer state lost",
    meaning="The optimizer has counted far fewer steps than were made.",
    so="each step is like Adam's first: as long as the learning rate, whatever the gradient.",
    fix="Build the optimizer once, before the loop. To change its rate, set param_groups' 'lr'.",
)
NOT_FINITE = STEPS.fault(
    "weights not finite",
    meaning="Weights of the loss have become NaN.",
    so="the run has stopped learning.",
    fix="Look for a division by zero or a log of zero in the loss, lower the learning rate, or "
    "clip the gradients.",
)
UNCLIPPED = STEPS.fault(
    "gradients not clipped",
    meaning="The optimizer steps on gradients far larger than the trainer's clip_norm.",
    so="clip_norm does not limit the updates.",
    fix="In your own stepper or op, call clip_grad_norm_ after backward() and before step().",
)
IDLE_SCHEDULER = STEPS.fault(
    "scheduler of another optimizer",
    meaning="A scheduler sets the learning rate of an optimizer that does not train.",
    so="the learning rate never changes.",
    fix="Build the scheduler on the optimizer that trains.",
)
OVERWRITTEN = STEPS.fault(
    "learning rate overwritten",
    meaning="One op sets the learning rate, and a later op puts it back.",
    so="setting it has no effect.",
    fix="Let one scheduler set the rate. To change it by hand, change the scheduler's base_lrs.",
)
RUNS_OUT = STEPS.fault(
    "learning rate runs out",
    meaning="The learning rate reaches 0 early in the run, or becomes negative.",
    so="learning stops, or goes backwards, long before the run ends.",
    fix="Step the scheduler in the unit that its length is given in: once per rollout, or once per "
    "update.",
)

_EARLY = 0.6  # of the run; a schedule that ends later than this may be meant
_LONGEST_FREEZE = 10_000  # updates for which a loop may hold a network back on purpose


class Use(NamedTuple):
    """The trainable parameters that the loss reads, and those of them that get a gradient."""

    read: set[Tensor]
    learning: set[Tensor]


@lasting
def _use(record: Record) -> Use:
    probe = record.once(Probe)
    # Sparse rewards or advantages may all be 0.
    signals = {record.key("advantage"), ("next", *record.key("reward"))}
    batch = probe.moved(record.minibatch, sorted(signals & leaves(record.minibatch).keys()))
    recording = Recording(probe.copies)
    gradients = probe.gradients(probe.terms(batch, recording).values())
    read = set(gradients).union(*(result.sources for result in recording.results))
    return Use(read - {pair.target for pair in record.once(target_pairs)}, reached(gradients))


def _listed(record: Record, fault: Fault, params: set[Tensor], what: str) -> Findings:
    if names := record.names_of(params):
        yield fault(f"{len(names)} trainable tensors {what} ({some(names)})")


@STEPS.experiment("every trained weight moves")
def all_move(record: Record) -> Findings:
    """If a parameter that the loss reads stands still, find where its gradient stops."""
    spoilt = {param for param in record.weights if param.isnan().any()}
    yield from _listed(record, NOT_FINITE, spoilt, f"hold NaN after {record.age}")
    stepper = record.intent.stepper
    delay = getattr(stepper, "policy_update_delay", 1)
    delay *= getattr(stepper, "gradient_accumulation_steps", 1)
    wait_until(record.updates >= max(2 * delay, 3), f"only {record.age} were made")
    trainable = {param for param in record.weights if param.requires_grad}
    if not (still := trainable - record.moved(trainable)):
        return
    read, learning = record.once(_use)
    stepped = still & {param for param, rate in record.rates.items() if rate}
    what = "get a gradient, and are not among an optimizer's parameters"
    yield from _listed(record, LEFT_OUT, (still & learning) - record.groups.keys(), what)
    if stepped & read and record.intent.may_change_later(stepped):
        is_overdue = record.has_ended or record.updates > _LONGEST_FREEZE or not record.step_counts
        wait_until(is_overdue, "your own code may train some later")
    what = f"have a gradient and a learning rate, and are unchanged after {record.age}"
    yield from _listed(record, STUCK, stepped & learning, what)
    # A matrix alone has no gradient if its inputs are 0. Its layer's bias still has one.
    layers = {
        param: record.weights[param].rpartition(".")[0] for param in (stepped & read) - learning
    }
    with_a_bias = {layer for param, layer in layers.items() if param.squeeze().ndim < 2}
    dead = {param for param, layer in layers.items() if layer in with_a_bias}
    what = "take part in the loss, and get a zero gradient or none"
    yield from _listed(record, NO_GRADIENT, dead, what)


@STEPS.experiment("every member of an ensemble learns")
def members_learn(record: Record) -> Findings:
    """TorchRL stacks its critics, so a tensor moves if any one of them does."""
    ensembles = [part for part in objects_in(record.loss, TensorDictParams) if part.batch_dims]
    applies_if(ensembles)
    probe = record.once(Probe)
    gradients = probe.gradients(probe.terms(record.minibatch).values())
    for ensemble in ensembles:
        params = gradients.keys() & ensemble.parameters()
        by_member = [gradients[param].reshape(len(param), -1) for param in params]
        if params and len((learns := torch.cat(by_member, 1).any(1)).unique()) == 2:
            what = f"get no gradient for {count_of(~learns, 'critics')}, which are never trained"
            yield from _listed(record, NO_GRADIENT, params, what)


@STEPS.experiment("each gradient reaches one step")
def used_once(record: Record) -> Findings:
    """Count the steps that each backward pass went into, parameter by parameter."""
    for optimizer in record.optimizers:
        counts = Counter(param for group in optimizer.param_groups for param in group["params"])
        listed_twice = {param for param, count in counts.items() if count > 1}
        yield from _listed(record, TWICE, listed_twice, "are duplicates in the optimizer")
    ledger = record.ledger
    made = [number for number, params in enumerate(ledger.passes) if params]
    applies_if(len(made) >= 4)
    used: dict[Tensor, set[int]] = {}
    repeated, accumulated = Counter[Tensor](), Counter[Tensor]()
    for step in ledger.steps:
        for param, held in step.items():
            earlier = used.setdefault(param, set())
            if earlier.intersection(held):
                (repeated if earlier.issuperset(held) else accumulated)[param] += 1
            earlier.update(held)
    what = "are stepped again on a gradient that an earlier step has used"
    yield from _listed(record, TWICE, _often(repeated), what)
    what = "are stepped on the sum of the new gradient and one that was never zeroed"
    yield from _listed(record, ACCUMULATES, _often(accumulated), what)
    in_a_step = set[int]().union(*used.values())
    # The latest may still be waiting for their step, unless steps come and find nothing.
    last = max(in_a_step, default=len(ledger.passes) if ledger.steps else -1)
    over = [number for number in made if number <= last]
    lost = set(over) - in_a_step
    if len(lost) >= max(0.4 * len(over), 3):
        yield DISCARDED(
            f"the gradients of {len(lost)} of {len(over)} backward passes were cleared before any "
            "step, and never reach the optimizer"
        )


def _often(counts: Counter[Tensor]) -> set[Tensor]:
    return {param for param, count in counts.items() if count >= 2}


@STEPS.experiment("steps go downhill")
def downhill(record: Record) -> Findings:
    """An optimizer moves against a bounded gradient, remembers its steps, and is not undone."""
    steps = record.step_log.steps
    descents = [step.descent for step in steps if step.descent]
    applies_if(len(descents) >= 3)
    if any(group.get("maximize") for group in record.groups.values()):
        if is_known(record.loss):
            yield WRONG_SIGN("the optimizer has maximize=True, and ascends the loss")
    elif sum(descent < 0 for descent in descents) > 0.8 * len(descents):
        rate = min(map(learning_rate, record.groups.values()))
        hint = f", with a negative learning rate of {rate:.3g}" if rate < 0 else ""
        yield UPHILL(f"in {len(descents)} steps, the weights moved along the gradient{hint}")
    if setbacks := sum(step.setback > 0.99 for step in steps):
        yield UNDONE(
            f"{setbacks} times, something moved them straight back towards the first weights"
        )
    limit, largest = record.intent.clip_norm, max(step.gradient_norm for step in steps)
    # Each network may be clipped by itself.
    if limit is not None and largest > 2 * limit:
        yield UNCLIPPED(
            f"the optimizer stepped on a gradient of norm {largest:.3g}, with clip_norm={limit}"
        )
    counted = Counter[Tensor]()
    for optimizer in record.optimizers:
        for param, state in optimizer.state.items():
            counted[param] = max(counted[param], int(state.get("step", record.updates)))
    forgotten = {param for param, count in counted.items() if 3 * count < record.step_counts[param]}
    yield from _listed(
        record, FORGETS, forgotten, "have had far more steps than their optimizer counts"
    )


@lasting
@note("minibatch", 1)
def _spent(record: Record, minibatch: TensorDictBase | None = None) -> str | None:
    """Describe a learning rate that is all but 0 early in the run, or negative before its end."""
    done, groups = record.intent.collected() / record.intent.total, record.groups
    for param, highest in record.rates.items():
        rate = learning_rate(groups[param])
        if highest > 0 and rate < 1e-4 * highest and 0 < done < (1 if rate < 0 else _EARLY):
            return f"it fell from {highest:.3g} to {rate:.3g} within {100 * done:.3g}% of the run"
    return None


@STEPS.experiment("the learning rate lasts")
def rate_lasts(record: Record) -> Findings:
    """A rate that an op sets is the one that is used, and a schedule does not end early."""
    for rates in record.rates_between_updates.values():
        for before, asked, after in zip(rates, rates[1:], rates[2:], strict=False):
            if abs(after - before) < 0.2 * abs(asked - before) and asked > 0:
                yield OVERWRITTEN(
                    f"an op set it to {asked:.3g}, and a later op put it back to {after:.3g}"
                )
    # A loop may stop before its collector does, and its schedule with it.
    now = None if record.has_ended else _spent(record)
    if evidence := next(iter(record.notes(_spent)), now):
        yield RUNS_OUT(evidence)
        return
    groups = record.groups
    applies_if(any(rate != learning_rate(groups[param]) for param, rate in record.rates.items()))
    is_late = record.intent.collected() >= _EARLY * record.intent.total
    wait_until(is_late or record.has_ended, "it is still falling")
