"""Change one input of a copy of the loss, and see which gradients move, and which way."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import PPOLoss

from torchrl_ext.common.rollouts import Key, key_name
from torchrl_ext.loop_check.actor_and_critic import (
    actor_params,
    critic_outputs,
    far_apart,
    output_gradients,
    signal_key,
)
from torchrl_ext.loop_check.forward_log import OpResult
from torchrl_ext.loop_check.gradients import gradients_of, reached
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import (
    MASKS,
    after_step,
    before_step,
    count_of,
    named,
    tensors_by_key,
)
from torchrl_ext.loop_check.stages import OBJECTIVE, Findings
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.ratio import unsummed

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
MANY_RATIOS = OBJECTIVE.fault_of(
    unsummed,
    meaning="PPO gets several log-probabilities or advantages for one decision.",
    fix="Use IndependentNormal or TanhNormal, or wrap the distribution in Independent(..., 1), so "
    "that the log-probability is summed over the action. Give the critic one output.",
)
AGENT_SCALES = OBJECTIVE.fault(
    "agents normalised together",
    meaning="Agents whose advantages differ more than twentyfold in spread are normalised as one.",
    so="the agent with the smaller rewards hardly learns.",
    fix="Give the loss normalize_advantage_exclude_dims=(-2,), the dimension of the agents.",
)

_MAX_SPREAD_RATIO = 20  # between two agents' advantages


@OBJECTIVE.experiment("critics follow the rewards")
def critics_follow_the_rewards(record: Record) -> Findings:
    """Give the copy far higher and far lower rewards, and see which way each output is pulled.

    A higher reward should pull a critic's value up, and an actor should move towards higher values
    of its own action. If not, that term of the loss has the wrong sign.
    """
    directions = critic_outputs(record)
    applies_if(directions)
    if max(directions.values()) < 0:
        yield WRONG_SIGN(f"a higher {key_name(signal_key(record))!r} pulls the critic's value down")
    log = probe_of(record).log
    actor, critic = actor_params(record), log.sources_of(directions)
    if actor <= critic:  # as in DQN
        return
    gradients = output_gradients(log)
    for index in gradients.keys() - directions.keys():
        # The critic's value of the actor's own action is computed from both networks.
        sources = log.results[index].sources
        values_the_action = actor <= sources and sources & (critic - actor)
        if values_the_action and gradients[index].min() >= 0 and gradients[index].any():
            yield WRONG_SIGN("the actor's loss falls with the critic's value of its action")


@OBJECTIVE.experiment("it reads its inputs")
def reads_its_inputs(record: Record) -> Findings:
    """Give the copy other rewards, and then other actions, and look at its likelihood ratio.

    Each should change the gradient, and the ratio should not be 1 once the weights have changed.
    If not, the loss uses something new in place of what was stored, or leaves it out.
    """
    probe, batch = probe_of(record), record.minibatch
    signal = signal_key(record)
    signals = sorted({record.key("advantage"), signal} & tensors_by_key(batch).keys())
    rewarded = probe.perturbed(batch, signals)  # sparse ones may all be 0
    if not (probe.tells_apart(batch, rewarded) or probe.tells_apart(*far_apart(rewarded, signals))):
        applies_if(target_pairs(record))  # or else it may be imitation, or a model
        yield IGNORED(
            f"the value target ignores the reward: changing {key_name(signal)!r} leaves the "
            "gradient as it is"
        )

    action = record.key("action")
    applies_if(actor_params(record) and action in batch)
    other = probe.perturbed(rewarded, [action])
    applies_if(not other.get(action).equal(batch.get(action)))
    if not probe.tells_apart(rewarded, other):
        yield IGNORED(f"changing the stored {key_name(action)!r} leaves the gradient as it is")

    # The copy's weights are shaken, so its ratio to the stored log-probability cannot be 1.
    ones = torch.ones(len(probe.odd_batch), dtype=torch.float64)
    for result in probe.log.results_of(r"^aten\.exp\.default$"):
        if result.tensor.requires_grad and result.value.flatten().equal(ones):
            yield IGNORED(
                "its likelihood ratio stays exactly 1 when the weights change: the old "
                "log-probability is recomputed by the current policy, and clipping never acts"
            )


@OBJECTIVE.experiment("the actor's loss spares the critic")
def actor_spares_the_critic(record: Record) -> Findings:
    """Differentiate each of the copy's terms by itself, and see which parameters it reaches.

    The actor's term may reach a shared trunk, but not all that the critic's does. If it does, and
    the run's critic was stepped on that backward pass, the critic learns to please the actor.
    """
    probe, actor = probe_of(record), actor_params(record)
    applies_if(actor)
    terms = probe.terms(record.minibatch)
    # A term that is the sum of the others is both the actor's and the critic's.
    reach = [
        reached(probe.gradients(term)) for term in terms.values() if not _is_a_sum(term, terms)
    ]
    critics = [params for params in reach if params - actor and not actor <= params]
    applies_if(critics)
    leaked = set[Tensor]()
    for critic in critics:
        if any(critic | actor <= params for params in reach):
            leaked |= critic - actor
    if record.gradient_log.passes:
        leaked &= record.gradient_log.stepped_along_with(actor)
    elif len(record.optimizers) > 1:
        return  # the critic's gradients may be cleared in between
    yield from LEAK.in_tensors(
        record.names_of(leaked),
        "trainable tensors of the critic get a gradient from the actor's loss",
    )


def _is_a_sum(term: Tensor, terms: dict[str, Tensor]) -> bool:
    """Whether ``term`` is computed from any other of ``terms``."""
    others = {name: other for name, other in terms.items() if other is not term}
    return bool(gradients_of(term.sum(), others))


@OBJECTIVE.experiment("masked rows give no gradient")
def masked_rows_give_no_gradient(record: Record) -> Findings:
    """Give the copy other rewards and advantages where a mask marks padding or an absent agent.

    The gradient should stay as it is. If it changes, the loss does not know of the mask.
    """
    batch, key = record.required_notes(_masked_minibatch)[0]
    probe = probe_of(record)
    mask, other = batch.get(key), batch.copy()
    for name, signal in _signals(record, batch, mask).items():
        absent = ~mask.reshape(signal.shape)
        other.set(name, signal + absent * (1 + probe.noise(signal).abs()))
    if probe.tells_apart(batch, other):
        yield UNMASKED(
            f"{key_name(key)!r} marks {count_of(~mask, 'entries')} of a minibatch as dead or "
            "padded, and they change the gradient"
        )


@note("minibatch", keep=1)
def _masked_minibatch(record: Record, batch: TensorDictBase) -> tuple[TensorDictBase, Key] | None:
    """A minibatch in which a mask marks some entries as absent, and that mask's key."""
    tensors = tensors_by_key(batch)
    flags = named(after_step(tensors), "done", "terminated").values()
    for key, mask in named(before_step(tensors), *MASKS).items():
        # Some programs keep "not done" under such a name.
        is_a_flag = any(flag.flatten().bool().equal(~mask.flatten().bool()) for flag in flags)
        is_mixed = mask.dtype is torch.bool and len(mask.unique()) == 2
        if is_mixed and not is_a_flag and _signals(record, batch, mask):
            return batch.detach().clone(), key
    return None


def _signals(record: Record, batch: TensorDictBase, mask: Tensor) -> dict[Key, Tensor]:
    """The advantages, targets and rewards that have one value for each of the mask's."""
    names = record.key("advantage")[-1], record.key("value_target")[-1], record.key("reward")[-1]
    return {
        key: signal
        for key, signal in named(tensors_by_key(batch), *names).items()
        if signal.numel() == mask.numel() and signal.shape[-1] == 1
    }


@OBJECTIVE.experiment("shapes match")
def shapes_match(record: Record) -> Findings:
    """Look at the shapes in a minibatch, and at those of the copy's results on an odd length.

    PPO should get one log-probability and one advantage for each decision. No elementwise operation
    should give a square of rows by rows, which is what ``[rows]`` and ``[rows, 1]`` broadcast to.
    """
    if isinstance(record.loss, PPOLoss):
        yield from _check_decisions(record, record.minibatch)
    probe = probe_of(record)
    rows = len(probe.odd_batch)
    for result in probe.log.results:
        if _broadcasts_to_a_square(result, rows):
            inputs = " and ".join(str(list(shape)) for shape in result.input_shapes)
            yield BROADCAST(
                f"on {rows} rows, it broadcasts {inputs} to the shape {list(result.value.shape)}"
            )


def _check_decisions(record: Record, batch: TensorDictBase) -> Findings:
    """A row has one decision, or one for each agent of the group that the action is in."""
    log_prob = batch.get(record.key("sample_log_prob"), None)
    if not isinstance(log_prob, Tensor):  # a composite action has one for each part
        return
    advantage = batch.get(record.key("advantage"), torch.zeros(*batch.shape, 1))
    group = record.key("action")[:-1]
    agents = batch.get(group) if group else batch
    decisions = max(agents.numel(), advantage.shape[:-1].numel())
    for name, tensor in (("log-probability", log_prob), ("advantage", advantage)):
        if tensor.numel() > decisions:
            yield MANY_RATIOS(
                f"the {name} has the shape {tuple(tensor.shape)}: {tensor.numel()} values for "
                f"{decisions} decisions"
            )


def _broadcasts_to_a_square(result: OpResult, rows: int) -> bool:
    """A product of matrices may give a square on purpose, as in a contrastive loss."""
    shape = result.value.shape
    if shape.count(rows) != 2 or shape.numel() != rows**2:
        return False
    broadcasts = torch.Tag.pointwise in getattr(result.op, "tags", ()) or "expand" in str(result.op)
    return broadcasts and all(given.count(rows) < 2 for given in result.input_shapes)


@OBJECTIVE.experiment("agents have one scale")
def agents_have_one_scale(record: Record) -> Findings:
    """Where the loss normalises all agents' advantages together, compare their spreads.

    They should be of one order. If not, one agent's advantages are all but 0 afterwards.
    """
    advantage = required(record.drawn.get(record.key("advantage")))
    applies_if(advantage.shape[1] > 1)
    are_together = not getattr(record.loss, "normalize_advantage_exclude_dims", True)
    applies_if(are_together and record.loss.normalize_advantage)
    spreads = advantage.std(0)
    if spreads.max() > _MAX_SPREAD_RATIO * spreads.min() > 0:
        yield AGENT_SCALES(
            f"the agents' advantages have spreads from {spreads.min():.3g} to {spreads.max():.3g}"
        )
