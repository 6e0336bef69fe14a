"""Work out a trainer's loop from its facts and its hooks' plans, without running it.

Every rule is a test of this forecast, and ``explain`` puts it into words.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property

from torchrl.data import SamplerWithoutReplacement, SliceSampler

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.networks import Kind
from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.estimators import Per, loss_key, loss_source, stock_sources
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import NStep, n_steps_in
from torchrl_ext.loop.plans import Estimation, PacingPlan, Plan, ValuePlan
from torchrl_ext.loop.recognise import display_name
from torchrl_ext.rules.minibatches import Minibatches
from torchrl_ext.rules.setup import Setup
from torchrl_ext.rules.target_timing import Count, TargetTiming, product, quotient
from torchrl_ext.sampling.sampler import TrajectorySampler

_RUNS_PER: dict[str, Per] = {
    "batch_process": "rollout",
    "pre_epoch": "epoch",
    "process_optim_batch": "minibatch",
}

# A hook that is not registered is read as one that plans nothing.
_NO_VALUE_HOOK = ValuePlan(
    edits=[],
    estimations=[],
    stores=False,
    sampler=None,
    has_segments=False,
    makes_passes=False,
    replaces_windows=False,
)
_NO_PACING = PacingPlan(edits=[], schedule=None, interval=None, updaters=[], stores=False)


class Forecast:
    """The loop that a trainer will run, once its hooks have made their edits.

    Counts are means over a long run, after warm-up and with the buffer full. A count that is not
    fixed is None, and a rule that needs it keeps silent.

    Args:
        facts: The trainer as its user built it.
        plans: What its hooks will change.

    Attributes:
        value: The plan of the value hooks. It is empty unless ``has_value_hook``.
        pacing: The plan of the throttle and the target sync. It is empty unless ``has_pacing``.
        schedule: When the throttle makes updates. None without a throttle.
        hook_stores: Whether a hook stores the rollouts, in place of the trainer's op.
        collector_stores: Whether the collector fills the buffer itself.
        stores_each_epoch: Whether the trainer's op that stores a rollout runs before every epoch.
        rows: The transitions between one round of updates and the next.
    """

    def __init__(self, facts: Facts, plans: Sequence[Plan]) -> None:
        self.facts, self.plans, self.setup = facts, plans, Setup(facts)
        self.trainer, self.loss = facts.trainer, facts.loss
        self.env, self.buffer, self.postproc = facts.env, facts.buffer, facts.postproc

        self.value = self.plan_of(ValuePlan) or _NO_VALUE_HOOK
        self.pacing = self.plan_of(PacingPlan) or _NO_PACING
        self.has_value_hook = self.value is not _NO_VALUE_HOOK
        self.has_pacing = self.pacing is not _NO_PACING
        self.schedule = self.pacing.schedule

        self.hook_stores = self.value.stores or self.pacing.stores
        self.collector_stores = facts.owned is not None
        self.stores_each_epoch = any(op.stage == "pre_epoch" for op in facts.extends)
        self.rows = None if facts.in_background else facts.rows

    def plan_of(self, kind: type[Kind]) -> Kind | None:
        """Return the first plan of the class ``kind``, or None if no hook has made one."""
        return next((plan for plan in self.plans if isinstance(plan, kind)), None)

    def user_op_names(self, *stages: str) -> list[str]:
        """Return the names of the user's ops at these stages, which may do anything."""
        return [
            f"{display_name(op.function)} at {op.stage!r}" for op in self.facts.user_ops(*stages)
        ]

    def user_code(self, *stages: str) -> list[str]:
        """Return the names of the user's stepper, if there is one, and of their ops there."""
        stepper = self.setup.user_stepper
        as_stepper = [] if stepper is None else [f"{display_name(stepper)} as the stepper"]
        return as_stepper + self.user_op_names(*stages)

    @property
    def subject(self) -> str:
        """Which rules apply, beside those for any trainer."""
        if self.estimations:
            return "on-policy"
        return "any" if self.buffer is None else "off-policy"

    @property
    def envs(self) -> int:
        """The environments that share a rollout. Workers may hold more than this knows of."""
        if self.env is not None:
            return self.env.batch_size.numel()
        vector_size = getattr(self.facts.local_env, "num_envs", 1)
        return getattr(self.facts.collector, "num_workers", vector_size)

    @cached_property
    def minibatches(self) -> Minibatches:
        """What the minibatches are made of."""
        return Minibatches(self.setup, self.value, self.rows, self.envs)

    @cached_property
    def target(self) -> TargetTiming:
        """When the target network moves."""
        return TargetTiming(self.facts, self.plan_of(PacingPlan), self.rate, self.rows)

    # Passes of a sampler

    @property
    def steps_per_epoch(self) -> float:
        """The trainer's ``optim_steps_per_batch``, or infinity where that sets no limit."""
        steps = self.trainer.optim_steps_per_batch
        return math.inf if steps is None else steps

    @property
    def iterates(self) -> bool:
        """Whether the trainer's op iterates over the buffer, and so notices the end of a pass."""
        return self.facts.replay is not None and self.facts.replay.stock.iterate

    @property
    def makes_passes(self) -> bool:
        """Whether an epoch ends when the sampler has drawn every row."""
        runs_out = isinstance(self.minibatches.sampler, SamplerWithoutReplacement)
        return self.value.makes_passes or (runs_out and self.iterates and self.schedule is None)

    @property
    def passes_over_segments(self) -> bool:
        """Whether a pass is over segments of trajectories, so that minibatches vary in size."""
        only_slices = self.has_value_hook and not self.value.makes_passes
        return isinstance(self.minibatches.sampler, TrajectorySampler) and not only_slices

    @property
    def pass_rows(self) -> int | None:
        """The rows that a pass goes over. A value hook keeps only the latest rollout."""
        return self.rows if self.has_value_hook else self.buffer.storage.max_size

    @cached_property
    def pass_length(self) -> int | None:
        """The minibatches in a pass. Segments of trajectories may need more."""
        batches = self.minibatches
        if not (self.makes_passes and batches.rows_are_transitions):
            return None
        length = quotient(self.pass_rows, batches.size)
        if length is None or isinstance(batches.sampler, SliceSampler):
            return None
        return math.floor(length) if batches.sampler.drop_last else math.ceil(length)

    @cached_property
    def passes(self) -> Fraction | None:
        """The passes after each rollout."""
        if self.pass_length is None:
            return None
        if self.has_value_hook:
            return Fraction(self.trainer.num_epochs)
        if self.steps_per_epoch <= 0:
            return Fraction(0)
        # The trainer needs one more step to find that a pass is over, and that ends an epoch.
        epochs_per_pass = max(math.ceil((self.pass_length + 1) / self.steps_per_epoch), 1)
        return Fraction(self.trainer.num_epochs, epochs_per_pass)

    # Updates

    @cached_property
    def updates(self) -> Fraction | None:
        """The updates after each rollout."""
        if self.facts.in_background:
            return None
        if self.schedule is not None:
            return product(self.rate, self.rows)
        if self.makes_passes:
            return product(self.passes, self.pass_length)
        if self.steps_per_epoch == math.inf:
            return None
        return Fraction(max(self.steps_per_epoch, 0) * self.trainer.num_epochs)

    @cached_property
    def rate(self) -> Fraction | None:
        """The updates per transition. A throttle that counts in another unit may not fix them."""
        if self.schedule is not None:
            return self.schedule.updates_per_transition
        return quotient(self.updates, self.rows)

    @cached_property
    def uses(self) -> Fraction | None:
        """The number of minibatches that a transition is in."""
        if not self.minibatches.rows_are_transitions:
            return None
        if self.passes is not None and not self.minibatches.sampler.drop_last:
            return quotient(product(self.passes, self.pass_rows), self.rows)
        return product(self.rate, self.minibatches.size)

    def calls(self, per: Per) -> Count:
        """Return how often, for each rollout, an op runs that runs once ``per`` that."""
        return {"rollout": 1, "epoch": self.trainer.num_epochs, "minibatch": self.updates}[per]

    # What is stored

    @property
    def trainer_stores(self) -> bool:
        """Whether the storing is left to the trainer's ``ReplayBufferTrainer.extend`` ops."""
        return not (self.hook_stores or self.collector_stores or self.facts.remote_learner)

    @cached_property
    def copies(self) -> int:
        """How often each transition is written to the buffer."""
        if not self.trainer_stores:
            return 1
        epochs = self.trainer.num_epochs
        return sum(epochs if op.stage == "pre_epoch" else 1 for op in self.facts.extends)

    @property
    def warm_up_lost(self) -> int:
        """The transitions that come before the first epoch, if only an epoch stores any."""
        if not (self.trainer_stores and self.stores_each_epoch and self.rows):
            return 0
        return self.rollouts_without_updates(self.rows * self.trainer.frame_skip) * self.rows

    def rollouts_without_updates(self, frames_per_rollout: int) -> int:
        """Return how many rollouts end during warm-up, so that the trainer skips their epochs."""
        return max(math.ceil(self.facts.warm_up / frames_per_rollout) - 1, 0)

    @cached_property
    def n_steps(self) -> list[NStep]:
        """The transforms that sum the rewards of several steps."""
        local = n_steps_in(self.postproc) + n_steps_in(self.setup.buffer_transform)
        return [n_step for n_step in local + self.pacing.remote_n_steps if n_step.n_steps > 1]

    # Where advantages come from

    @cached_property
    def estimations(self) -> list[Estimation]:
        """Every advantage estimator that will run.

        They are those of the value hooks, those of the ops that no hook replaces, and the loss's
        own if none of the others gives it an advantage.
        """
        estimations = list(self.value.estimations)
        replaced = [op for estimation in estimations for op in estimation.source.replaces]
        for source in stock_sources(self.facts):
            [op] = source.replaces
            if op not in replaced:
                per = _RUNS_PER[op.stage]
                estimations.append(Estimation(source, per, reaches_loss=self._reaches_loss(op)))
        if self._loss_has_to_estimate(estimations):
            with suppress(Refusal):  # a user's loss may have no estimator to fall back on
                estimations.append(Estimation(loss_source(self.facts), "minibatch"))
        return estimations

    @property
    def unhooked_estimations(self) -> list[Estimation]:
        """The estimations whose results reach the loss, and that no value hook takes care of."""
        return [found for found in self.estimations if found.reaches_loss and not found.hooked]

    def _loss_has_to_estimate(self, others: list[Estimation]) -> bool:
        key = loss_key(self.loss, "advantage")
        if key is None or getattr(self.loss, "critic_network", None) is None:
            return False
        return not any(other.source.writes(key) for other in others if other.reaches_loss)

    def _reaches_loss(self, estimator: Op) -> bool:
        """False if the trainer's op has stored the rollout by the time that this op runs."""
        is_on_minibatches = estimator.stage == "process_optim_batch"
        if is_on_minibatches or self.facts.replay is None or self.hook_stores:
            return True
        ops = self.facts.at("batch_process", "pre_epoch")
        return any(op in self.facts.extends for op in ops[ops.index(estimator) + 1 :])
