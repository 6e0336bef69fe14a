"""Every gradient reaches exactly one step, downhill, and every parameter gets its steps."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.experiments.objective import WRONG_SIGN
from torchrl_ext.loop_check.forward_log import ForwardLog
from torchrl_ext.loop_check.gradients import reached
from torchrl_ext.loop_check.notes import lasting, note
from torchrl_ext.loop_check.preconditions import applies_if, wait_until
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import count_of, fraction, tensors_by_key
from torchrl_ext.loop_check.stages import STEPS, Fault, Findings
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.optimizers import idle_scheduler, stepped_twice
from torchrl_ext.rules.parts import ensembles_in, listed_twice, more_than_once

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
STEPPED_TWICE = STEPS.fault_of(
    stepped_twice,
    meaning="A weight is listed twice in an optimizer, or is stepped twice on one gradient.",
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
WEIGHTS_OVERWRITTEN = STEPS.fault(
    "weights overwritten",
    meaning="Between steps, something moves the weights back towards their first values.",
    so="what the optimizer has learnt is lost.",
    fix="Copy or average from the trained network into the target or the collector's policy, and "
    "not the other way.",
)
STATE_LOST = STEPS.fault(
    "optimizer state lost",
    meaning="The optimizer has counted far fewer steps than were made.",
    so="each step is like Adam's first: as long as the learning rate, whatever the gradient.",
    fix="Build the optimizer once, before the loop. To change its rate, set param_groups' 'lr'.",
)
WEIGHTS_NOT_FINITE = STEPS.fault(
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
# Only a static rule finds this one.
STEPS.fault_of(
    idle_scheduler,
    meaning="A scheduler sets the learning rate of an optimizer that does not train.",
    fix="Build the scheduler on the optimizer that trains.",
)
RATE_OVERWRITTEN = STEPS.fault(
    "learning rate overwritten",
    meaning="One op sets the learning rate, and a later op puts it back.",
    so="setting it has no effect.",
    fix="Let one scheduler set the rate. To change it by hand, change the scheduler's base_lrs.",
)
RATE_RUNS_OUT = STEPS.fault(
    "learning rate runs out",
    meaning="The learning rate reaches 0 early in the run, or becomes negative.",
    so="learning stops, or goes backwards, long before the run ends.",
    fix="Step the scheduler in the unit that its length is given in: once per rollout, or once per "
    "update.",
)

_EARLY = 0.6  # of the run; a schedule that ends later than this may be meant
_LONGEST_FREEZE = 10_000  # updates for which a loop may hold a network back on purpose


def _report(record: Record, fault: Fault, params: Collection[Tensor], what: str) -> Findings:
    """Yield a finding that names ``params``, if there are any."""
    return fault.in_tensors(record.names_of(params), f"trainable tensors {what}")


@STEPS.experiment("every trained weight moves")
def weights_move(record: Record) -> Findings:
    """Compare each trainable parameter with its first value, and ask the copy why one has stayed.

    All that the loss reads should have moved. One that gets a gradient is in no optimizer, or its
    steps are lost. One that gets none is cut off from the loss.
    """
    spoilt = {param for param in record.param_names if param.isnan().any()}
    yield from _report(record, WEIGHTS_NOT_FINITE, spoilt, f"hold NaN after {record.age}")
    stepper = record.settings.stepper
    delay = getattr(stepper, "policy_update_delay", 1)
    delay *= getattr(stepper, "gradient_accumulation_steps", 1)
    wait_until(record.updates >= max(2 * delay, 3), f"only {record.age} were made")
    still = set(record.trainable) - record.moved(record.trainable)
    if not still:
        return

    read, learning = _params_in_loss(record)
    left_out = (still & learning) - record.learning_rates.keys()
    yield from _report(
        record, LEFT_OUT, left_out, "get a gradient, and are not among an optimizer's parameters"
    )

    # A learning rate of 0 is a way to freeze a parameter.
    stepped = {param for param in still if record.highest_rates.get(param)}
    if stepped & read and record.settings.may_change_later(stepped):
        is_overdue = record.has_ended or record.updates > _LONGEST_FREEZE or not record.step_counts
        wait_until(is_overdue, "your own code may train some later")
    yield from _report(
        record,
        STUCK,
        stepped & learning,
        f"have a gradient and a learning rate, and are unchanged after {record.age}",
    )
    cut_off = _in_layers_with_a_bias(record, (stepped & read) - learning)
    yield from _report(
        record, NO_GRADIENT, cut_off, "take part in the loss, and get a zero gradient or none"
    )


class ParamsInLoss(NamedTuple):
    """The tensors that the loss reads, but for its target networks, and those with a gradient."""

    read: set[Tensor]
    learning: set[Tensor]


@lasting
@once_per_record
def _params_in_loss(record: Record) -> ParamsInLoss:
    probe, batch = probe_of(record), record.minibatch
    # Sparse rewards or advantages may all be 0.
    signals = {record.key("advantage"), ("next", *record.key("reward"))}
    batch = probe.perturbed(batch, sorted(signals & tensors_by_key(batch).keys()))
    log = ForwardLog(probe.copies)
    gradients = probe.gradients(*probe.terms(batch, log.logging).values())
    targets = {pair.target for pair in target_pairs(record)}
    return ParamsInLoss(log.sources.union(gradients) - targets, reached(gradients))


def _in_layers_with_a_bias(record: Record, params: set[Tensor]) -> set[Tensor]:
    """A matrix alone has no gradient if its inputs are 0. Its layer's bias would still have one."""
    layers = {param: record.param_names[param].rpartition(".")[0] for param in params}
    with_a_bias = {layer for param, layer in layers.items() if param.squeeze().ndim < 2}
    return {param for param, layer in layers.items() if layer in with_a_bias}


@STEPS.experiment("every member of an ensemble learns")
def ensemble_members_learn(record: Record) -> Findings:
    """Take the copy's gradient for each of the critics that TorchRL stacks in one tensor.

    All should get one. The tensor moves if any of them does, which hides one that the loss omits.
    """
    ensembles = ensembles_in(record.loss)
    applies_if(ensembles)
    probe = probe_of(record)
    gradients = probe.gradients(*probe.terms(record.minibatch).values())
    for ensemble in ensembles:
        params = gradients.keys() & ensemble.parameters()
        learns = torch.zeros(len(ensemble), dtype=torch.bool)
        for param in params:
            learns |= gradients[param].reshape(len(param), -1).any(1).cpu()
        if 0 < fraction(learns) < 1:
            what = f"get no gradient for {count_of(~learns, 'critics')}, which are never trained"
            yield from _report(record, NO_GRADIENT, params, what)


@STEPS.experiment("each gradient reaches one step")
def gradients_reach_one_step(record: Record) -> Findings:
    """Count the steps that each of the run's backward passes went into, parameter by parameter.

    It should be one. More means that ``step`` comes twice or ``zero_grad`` is missing. None means
    that ``zero_grad`` comes too early.
    """
    for optimizer in record.optimizers:
        yield from _report(
            record, STEPPED_TWICE, listed_twice(optimizer), "are duplicates in the optimizer"
        )
    log = record.gradient_log
    passes = [number for number, params in enumerate(log.passes) if params]
    applies_if(len(passes) >= 4)

    used: dict[Tensor, set[int]] = defaultdict(set)
    repeated, accumulated = Counter[Tensor](), Counter[Tensor]()
    for step in log.steps:
        for param, in_gradient in step.items():
            if in_gradient & used[param]:
                counts = repeated if in_gradient <= used[param] else accumulated
                counts[param] += 1
            used[param] |= in_gradient
    yield from _report(
        record,
        STEPPED_TWICE,
        more_than_once(repeated),
        "are stepped again on a gradient that an earlier step has used",
    )
    yield from _report(
        record,
        ACCUMULATES,
        more_than_once(accumulated),
        "are stepped on the sum of the new gradient and one that was never zeroed",
    )

    in_a_step = set[int]().union(*used.values())
    # The latest may still be waiting for their step, unless steps come and find nothing.
    last = max(in_a_step, default=len(log.passes) if log.steps else -1)
    settled = set(passes).intersection(range(last + 1))
    lost = settled - in_a_step
    if len(lost) >= max(0.4 * len(settled), 3):
        yield DISCARDED(
            f"the gradients of {len(lost)} of {len(settled)} backward passes were cleared before "
            "any step, and never reach the optimizer"
        )


@STEPS.experiment("steps go downhill")
def steps_go_downhill(record: Record) -> Findings:
    """Compare each of the first steps with its gradient, and with what happens until the next.

    A step should go against a gradient that is clipped as asked, and nothing should take it back.
    The optimizer should have counted about as many steps as were made, or else it is built anew.
    """
    steps = record.step_log.steps
    descents = torch.tensor([step.descent for step in steps if step.descent])
    applies_if(len(descents) >= 3)
    if record.maximises:
        if is_built_in(record.loss):  # the user's own may be a gain
            yield WRONG_SIGN("the optimizer has maximize=True, and ascends the loss")
    elif fraction(descents < 0) > 0.8:  # momentum takes a few steps uphill
        yield UPHILL(
            f"in {len(descents)} steps, the weights moved along the gradient, as with a negative "
            f"learning rate (the lowest is {min(record.learning_rates.values()):.3g})"
        )
    setbacks = torch.tensor([step.setback > 0.99 for step in steps])
    yield from WEIGHTS_OVERWRITTEN.in_rows(
        setbacks, "times, something moved them straight back towards the first weights"
    )

    limit = record.settings.clip_norm
    largest = max(step.gradient_norm for step in steps)
    if limit is not None and largest > 2 * limit:  # each network may be clipped by itself
        yield UNCLIPPED(
            f"the optimizer stepped on a gradient of norm {largest:.3g}, with clip_norm={limit}"
        )

    counted = Counter[Tensor]()
    for optimizer in record.optimizers:
        for param, state in optimizer.state.items():
            counted[param] = max(counted[param], int(state.get("step", record.updates)))
    forgotten = {param for param, count in counted.items() if 3 * count < record.step_counts[param]}
    yield from _report(
        record, STATE_LOST, forgotten, "have had far more steps than their optimizer counts"
    )


@STEPS.experiment("the learning rate lasts")
def learning_rate_lasts(record: Record) -> Findings:
    """Follow the learning rate between the trainer's ops, and over the run.

    A rate that one op sets should not be put back by the next. A schedule should last for most of
    the run, or else it is stepped in a smaller unit than its length was given in.
    """
    for rates in record.rates_between_updates.values():
        for before, asked, after in zip(rates, rates[1:], rates[2:], strict=False):
            if abs(after - before) < 0.2 * abs(asked - before) and asked > 0:
                yield RATE_OVERWRITTEN(
                    f"an op set it to {asked:.3g}, and a later op put it back to {after:.3g}"
                )
    # A loop may stop before its collector does, and its schedule with it.
    now = None if record.has_ended else _rate_run_out(record)
    if evidence := next(iter(record.notes(_rate_run_out)), now):
        yield RATE_RUNS_OUT(evidence)
        return
    applies_if(not record.highest_rates.items() <= record.learning_rates.items())  # it has fallen
    is_late = record.settings.collected() >= _EARLY * record.settings.total
    wait_until(is_late or record.has_ended, "it is still falling")


@lasting
@note("minibatch", keep=1)
def _rate_run_out(record: Record, minibatch: TensorDictBase | None = None) -> str | None:
    """Describe a learning rate that is all but 0 early in the run, or negative before its end."""
    progress = record.settings.collected() / record.settings.total
    rates = record.learning_rates
    for param, highest in record.highest_rates.items():
        rate = rates[param]
        too_early = 0 < progress < (1 if rate < 0 else _EARLY)
        if highest > 0 and rate < 1e-4 * highest and too_early:
            return (
                f"it fell from {highest:.3g} to {rate:.3g} within {100 * progress:.3g}% of the run"
            )
    return None
