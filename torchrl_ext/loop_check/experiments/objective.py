"""Change one input of a copy of the loss, and see which gradients move, and which way."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import PPOLoss

from torchrl_ext.common.numbers import some
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.loop_check.experiments.returns import target_key
from torchrl_ext.loop_check.probe import Probe, derivatives, is_made_of, reached
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.recording import Recording
from torchrl_ext.loop_check.rows import MASKS, Key, after_step, before_step, count_of, leaves, named
from torchrl_ext.loop_check.stages import OBJECTIVE, Findings, applies_if
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.objects import has_values, objects_in

WRONG_SIGN = OBJECTIVE.fault(
    "objective has the wrong sign",
    meaning="An update lowers the value of a rewarded state, the probability of a good action, or "
    "the entropy.",
    so="the optimizer, which minimises, drives that network the wrong way.",
    fix="Return minus the actor's objective as its loss, minus the entropy times a positive "
    "coefficient, and plus the critic's error. Leave the optimizer's maximize off.",
)
IGNORED = OBJECTIVE.fault(
    "loss ignores an input",
    meaning="The gradient does not depend on the reward, the stored action, the stored "
    "log-probability or the critic.",
    so="nothing can be learnt from it.",
    fix="Score the action that is stored in the minibatch, and not a new or a greedy one. Use the "
    "stored log-probability as the old one, and the reward in the value target.",
)
LEAK = OBJECTIVE.fault(
    "actor loss trains the critic",
    meaning="The critic is stepped on a gradient of the actor's loss.",
    so="the critic learns to please the actor, in place of predicting returns.",
    fix="Detach the advantage, or the critic's weights, in the actor's loss. With two optimizers, "
    "clear the critic's gradients just before its own backward pass.",
)
UNMASKED = OBJECTIVE.fault(
    "padding or absent agents trained",
    meaning="Entries that a mask marks as absent change the gradient.",
    so="the networks learn from steps that never happened.",
    fix="Set the loss's loss_mask_key, and the estimator's valid key, to the mask. For padding, "
    "register torchrl.trainers.mask_batch at 'process_optim_batch'.",
)
BROADCAST = OBJECTIVE.fault(
    "shapes broadcast in the loss",
    meaning="The loss broadcasts a column against a row, and so pairs every sample with every "
    "other.",
    so="every row's prediction is compared with every row's target or advantage.",
    fix="Give both tensors the same shape, with squeeze(-1) or unsqueeze(-1). TorchRL's rewards, "
    "flags, values and advantages end in a dimension of 1, and log-probabilities do not.",
)
MANY_RATIOS = OBJECTIVE.fault(
    "ratio for each action dimension",
    meaning="PPO gets several log-probabilities or advantages for one decision.",
    so="PPO clips each dimension by itself, and not the ratio of the action.",
    fix="Use IndependentNormal or TanhNormal, or wrap the distribution in Independent(..., 1), so "
    "that the log-probability is summed over the action. Give the critic one output.",
)
AGENT_SCALES = OBJECTIVE.fault(
    "agents normalised together",
    meaning="Agents whose advantages differ more than twentyfold in spread are normalised as one.",
    so="the agent with the smaller rewards hardly learns.",
    fix="Give the loss normalize_advantage_exclude_dims=(-2,), the dimension of the agents.",
)

_FAR = 100  # so that the error changes its sign, also under a loss that saturates, as Huber's does


def signal_key(record: Record) -> Key:
    """What the critic learns from: the value target if there is one, and otherwise the reward."""
    keys = leaves(record.minibatch)
    key = target_key(record, keys) or ("next", *record.key("reward"))
    applies_if(key in keys)
    return key


def value_outputs(record: Record) -> dict[int, float]:
    """Find the critics' outputs as those that a higher reward or target pulls one way in all rows.

    Returns:
        By its place in ``Probe.on_odd_batch``, 1 for an output that is pulled up, and -1 for down.
    """
    probe, key, pulls = record.once(Probe), signal_key(record), []
    batch = probe.odd_batch
    for shift in (_FAR, -_FAR):
        recording = probe.recorded(_shifted(batch, [key], shift))
        applies_if(recording.outputs == record.once(Probe).on_odd_batch.outputs)
        pulls.append(_pulls(recording))
    directions = {}
    for place in pulls[0].keys() & pulls[1].keys():
        change = (pulls[0][place] - pulls[1][place]).sign()
        if change.any() and change.sum().abs() == change.abs().sum():
            directions[place] = float(change.sum().sign())
    return directions


def _shifted(batch: TensorDictBase, keys: Iterable[Key], shift: float) -> TensorDictBase:
    return batch.copy().update({key: batch.get(key) + shift for key in keys})


def _pulls(recording: Recording) -> dict[int, Tensor]:
    """The direction in which minimising the objective moves each network's output."""
    outputs = {place: recording.results[place].tensor for place in recording.outputs}
    live = {place: output for place, output in outputs.items() if output.requires_grad}
    gradients = zip(live, derivatives(recording.objective, live.values()), strict=True)
    return {place: -gradient for place, gradient in gradients if gradient is not None}


def acting_params(record: Record) -> set[Tensor]:
    """The loss's parameters that decide the action, and get a gradient. Get it by ``once``."""
    probe = record.once(Probe)
    actor = getattr(record.loss, "actor_network", record.policy)
    addresses = {param.data_ptr() for param in objects_in(actor, Tensor) if has_values(param)}
    learning = reached(probe.gradients([record.once(Probe).on_odd_batch.objective]))
    return {param for param in learning if param.data_ptr() in addresses}


@OBJECTIVE.experiment("critics follow the rewards")
def critic_follows(record: Record) -> Findings:
    """A higher reward pulls a critic's value up, and an actor moves towards higher values."""
    directions, name = record.once(value_outputs), key_name(signal_key(record))
    applies_if(directions)
    if max(directions.values()) < 0:
        yield WRONG_SIGN(f"a higher {name!r} pulls the critic's value down")
    recording, actor = record.once(Probe).on_odd_batch, record.once(acting_params)
    critic = frozenset[Tensor]().union(*(recording.results[place].sources for place in directions))
    # The critic's value of the actor's own action is computed from both.
    for place, pull in _pulls(recording).items():
        sources = recording.results[place].sources
        is_judged = place not in directions and actor - critic and actor <= sources
        if is_judged and sources & (critic - actor) and (pull <= 0).all() and pull.any():
            yield WRONG_SIGN("the actor's loss falls with the critic's value of its action")


@OBJECTIVE.experiment("it reads its inputs")
def reads_inputs(record: Record) -> Findings:
    """Another action, or another reward, gives another gradient."""
    probe, batch = record.once(Probe), record.minibatch
    signals = {record.key("advantage"), signal_key(record)} & leaves(batch).keys()
    paid = probe.moved(batch, sorted(signals))  # sparse ones may all be 0
    far_apart = _shifted(paid, signals, _FAR), _shifted(paid, signals, -_FAR)
    if not (probe.depends_on(batch, paid) or probe.depends_on(*far_apart)):
        applies_if(record.once(target_pairs))  # or else it may be imitation, or a model
        yield IGNORED(
            f"the value target ignores the reward: changing {key_name(signal_key(record))!r} "
            "leaves the gradient as it is"
        )
    key = record.key("action")
    applies_if(record.once(acting_params) and key in batch)
    other = probe.moved(paid, [key])
    applies_if(not other.get(key).equal(batch.get(key)))
    if not probe.depends_on(paid, other):
        yield IGNORED(f"changing the stored {key_name(key)!r} leaves the gradient as it is")
    # The copy's weights are shaken, so its ratio to the stored log-probability cannot be 1.
    for result in record.once(Probe).on_odd_batch.results:
        is_a_ratio = result.op is torch.ops.aten.exp.default and result.tensor.requires_grad
        is_rows = result.value.numel() == len(probe.odd_batch)
        if is_a_ratio and is_rows and (result.value == 1).all():
            yield IGNORED(
                "its likelihood ratio stays exactly 1 when the weights change: the old "
                "log-probability is recomputed by the current policy, and clipping never acts"
            )


@OBJECTIVE.experiment("the actor's loss spares the critic")
def critic_apart(record: Record) -> Findings:
    """No critic is stepped on a backward pass of the actor's loss that has reached it."""
    probe, actor = record.once(Probe), record.once(acting_params)
    terms = list(probe.terms(record.minibatch).values())
    # A term that is the sum of the others is both the actor's and the critic's.
    reach = [reached(probe.gradients([term])) for term in terms if not is_made_of(term, terms)]
    critics = [params for params in reach if params - actor and not actor <= params]
    applies_if(actor and critics)
    leaked = set[Tensor]()
    for critic in critics:
        # Both losses reach a shared trunk, but only the critic's should reach its last layer.
        if any(critic | actor <= params for params in reach):
            leaked |= critic - actor
    if record.ledger.passes:
        leaked &= record.ledger.stepped_beside(actor)
    elif len(record.optimizers) > 1:
        return
    if names := record.names_of(leaked):
        yield LEAK(
            f"{len(names)} trainable tensors of the critic get a gradient from the actor's loss "
            f"({some(names)})"
        )


@note("minibatch", 1)
def _masked(record: Record, batch: TensorDictBase) -> tuple[TensorDictBase, Key] | None:
    """A minibatch in which a mask marks some rows as absent, and that mask's key."""
    tensors = leaves(batch)
    flags = named(after_step(tensors), "done", "terminated").values()
    for key, mask in named(before_step(tensors), *MASKS).items():
        # Some programs keep "not done" under such a name.
        is_flag = any(flag.flatten().bool().equal(~mask.flatten().bool()) for flag in flags)
        is_mixed = mask.dtype is torch.bool and len(mask.unique()) == 2
        if is_mixed and not is_flag and _signals(record, batch, mask):
            return batch.detach().clone(), key
    return None


def _signals(record: Record, batch: TensorDictBase, mask: Tensor) -> dict[Key, Tensor]:
    """The entries that say what to learn, with one value for each of the mask's."""
    names = record.key("advantage")[-1], record.key("value_target")[-1], record.key("reward")[-1]
    return {
        key: signal
        for key, signal in named(leaves(batch), *names).items()
        if signal.numel() == mask.numel() and signal.shape[-1] == 1
    }


@OBJECTIVE.experiment("masked rows give no gradient")
def masks_obeyed(record: Record) -> Findings:
    """Other rewards and advantages in padding, or for absent agents, leave the gradient alone."""
    applies_if(record.notes(_masked))
    (batch, key), probe = record.notes(_masked)[0], record.once(Probe)
    mask, other = batch.get(key), batch.copy()
    for name, signal in _signals(record, batch, mask).items():
        absent = ~mask.reshape(signal.shape)
        other.set(name, signal + absent * (1 + probe.noise(signal).abs()))
    if probe.depends_on(batch, other):
        yield UNMASKED(
            f"{key_name(key)!r} marks {count_of(~mask, 'entries')} of a minibatch as dead or "
            "padded, and they change the gradient"
        )


@OBJECTIVE.experiment("shapes match")
def shapes_match(record: Record) -> Findings:
    """Each row is paired with itself, and a decision has one log-probability and one advantage."""
    batch, action = record.minibatch, record.key("action")
    advantage = batch.get(record.key("advantage"), None)
    log_prob = batch.get(record.key("sample_log_prob"), None)
    if isinstance(record.loss, PPOLoss) and isinstance(log_prob, Tensor):
        advantage = log_prob.new_zeros(*batch.shape, 1) if advantage is None else advantage
        decisions = (batch.get(action[:-1]) if action[:-1] else batch).numel()
        decisions = max(decisions, advantage.shape[:-1].numel())
        for name, entry in (("log-probability", log_prob), ("advantage", advantage)):
            if entry.numel() > decisions:
                yield MANY_RATIOS(
                    f"the {name} has the shape {tuple(entry.shape)}: {entry.numel()} values for "
                    f"{decisions} decisions"
                )
    size = len(record.once(Probe).odd_batch)
    for result in record.once(Probe).on_odd_batch.results:
        shape, op = result.value.shape, result.op
        may_broadcast = torch.Tag.pointwise in getattr(op, "tags", ()) or "expand" in str(op)
        is_square = shape.count(size) == 2 and shape.numel() == size**2
        if may_broadcast and is_square and all(x.count(size) < 2 for x in result.input_shapes):
            listed = " and ".join(str(list(given)) for given in result.input_shapes)
            yield BROADCAST(f"on {size} rows, it broadcasts {listed} to the shape {list(shape)}")


@OBJECTIVE.experiment("agents have one scale")
def agents_apart(record: Record) -> Findings:
    """Agents whose advantages are normalised together have them about equally spread."""
    advantage = record.drawn.get(record.key("advantage"), torch.zeros(1, 1))
    are_together = not getattr(record.loss, "normalize_advantage_exclude_dims", True)
    applies_if(advantage.shape[1] > 1 and are_together and record.loss.normalize_advantage)
    spreads = advantage.std(0)
    if spreads.max() > 20 * spreads.min() > 0:
        yield AGENT_SCALES(
            f"the agents' advantages have spreads from {spreads.min():.3g} to {spreads.max():.3g}"
        )
