"""Rules on an off-policy trainer's records: its replay buffer, its logs and its checkpoints.

Each transition should be stored once, as the user's ops left it. Most of these faults are in
TorchRL's own ops, which the throttle replaces. Where only the data can show one, the throttle
reports it with the functions here that build its cause.
"""

from collections.abc import Iterator

from tensordict import unravel_key
from torchrl.collectors import Collector
from torchrl.data import PrioritizedSampler
from torchrl.trainers import LogScalar

from torchrl_ext.loop.estimators import loss_key
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import ResumePlan
from torchrl_ext.loop.recognise import display_name, is_built_in
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import EPOCH_HOOK, THROTTLE, Cause, rule

_MANY_ROLLOUTS = 100_000  # their logged values take about a hundred megabytes


@rule(
    "truncated on every row",
    "unusual",
    "any",
    so="whatever reads that flag is misled.",
    fixed_by_hook=True,
)
def truncated(loop: Forecast) -> Iterator[Cause]:
    """TorchRL's own op stores the rollout, and sets that flag throughout.

    It means to mark each environment's last step, as it flattens a rollout without padding.
    """
    flattens = any(op.owner.flatten_tensordicts for op in loop.facts.extends)
    has_flag = "truncated" in getattr(loop.env, "done_keys", ["truncated"])
    if loop.trainer_stores and flattens and has_flag and not loop.facts.pads:
        fix = EPOCH_HOOK if loop.estimations else THROTTLE
        yield Cause("storing a rollout sets 'truncated' throughout", fix)


@rule(
    "the collector's buffer",
    "wrong",
    "off-policy",
    so="the trainer's own extend will crash.",
    fixed_by_hook=True,
)
def stored_twice(loop: Forecast) -> Iterator[Cause]:
    """The collector fills the buffer, and the trainer would crash on trying to."""
    if loop.collector_stores and loop.stores_each_epoch and not loop.has_pacing:
        yield Cause("the collector fills the buffer, and yields no rollout", THROTTLE)


@rule(
    "lost warm-up",
    "wrong",
    "off-policy",
    so="they are never stored.",
    fixed_by_hook=True,
    spoils="minibatches",
)
def lost_warm_up(loop: Forecast) -> Iterator[Cause]:
    """The rollouts of ``init_random_frames`` are never stored."""
    if loop.warm_up_lost:
        evidence = f"the first {loop.warm_up_lost:,} transitions come before the first epoch"
        yield Cause(evidence, THROTTLE)


@rule(
    "repeated rows",
    "wrong",
    "off-policy",
    so="the buffer holds fewer than its size says.",
    fixed_by_hook=True,
)
def repeated(loop: Forecast) -> Iterator[Cause]:
    """Each epoch stores the rollout again."""
    if loop.copies > 1:
        yield Cause(f"each transition is stored {loop.copies} times", THROTTLE)


def no_priority(key: object) -> Cause:
    """Return the cause for an update that writes no ``key``, where the buffer reads priorities."""
    return Cause(
        f"the update leaves no {key!r} in the minibatch",
        "Make the buffer's priority_key the loss's. A stepper that sets priorities itself needs "
        "updates_replay_priority = True, and its trainer replay_buffer=...",
    )


def _updates_priorities(facts: Facts) -> bool:
    """Whether the stock trainer does. With a stepper, it never runs its ops at ``post_loss``."""
    if facts.stepper is None:
        return bool(facts.priority_ops)
    return getattr(facts.stepper, "updates_replay_priority", False)


@rule(
    "priorities never updated",
    "wrong",
    "off-policy",
    so="prioritized replay draws uniformly.",
    fixed_by_hook=True,
)
def frozen_priorities(loop: Forecast) -> Iterator[Cause]:
    """Nothing updates a prioritized buffer. If its ``priority_key`` is not the loss's, that is
    refused.
    """
    is_prioritized = isinstance(loop.minibatches.sampler, PrioritizedSampler)
    user_may = loop.user_code("post_loss", "process_loss", "post_optim_log")
    if not is_prioritized or user_may or loop.facts.remote_learner:
        return
    if not (loop.hook_stores or _updates_priorities(loop.facts)):
        yield Cause("no op changes the buffer's priorities after an update", THROTTLE)
    read = unravel_key(loop.buffer.priority_key)
    if is_built_in(loop.loss) and loss_key(loop.loss, "priority") not in (None, read):
        yield no_priority(read)


@rule("unused ops", "wrong", "off-policy", so="ops at 'batch_process' never run.")
def unused_ops(loop: Forecast) -> Iterator[Cause]:
    """The collector fills the buffer, so ops at ``batch_process`` never run."""
    ops = [op for op in loop.facts.at("batch_process") if op not in loop.facts.extends]
    if loop.collector_stores and ops:
        name = display_name(ops[0].function)
        yield Cause(
            f"the collector fills the replay buffer itself, and gives {name} no rollout",
            "Make them the collector's postproc, or give the buffer to the trainer alone.",
        )


def several_in_a_row(facts: Facts, size: int) -> Iterator[Cause]:
    """Yield a cause if it matters that the collector writes ``size`` transitions as one row.

    The trainer then counts the buffer's writes as frames. That is harmless if nothing goes by the
    count: the collector ends the run, and there is neither annealing nor a warm-up.
    """
    collector_ends_run = 0 < facts.collector.total_frames <= facts.trainer.total_frames
    count_matters = facts.anneals_epsilon or facts.warm_up or not collector_ends_run
    if size > 1 and count_matters:
        yield Cause(
            f"the collector writes {size} transitions at a time, which TorchRL counts as one frame",
            "Give the collector postproc=lambda rollout: rollout.reshape(-1) and "
            "extend_buffer=True, and the storage ndim=1 (and shared_init=True, if workers fill "
            "it), or give the buffer to the trainer alone.",
        )


@rule(
    "frames miscounted",
    "wrong",
    "off-policy",
    so="epsilon's annealing, init_random_frames and total_frames last that many times too long.",
)
def miscounted(loop: Forecast) -> Iterator[Cause]:
    """The collector writes several transitions as one row, which stretches epsilon's annealing, the
    warm-up or the run.
    """
    collector = loop.facts.collector
    # What a worker or a postproc makes of a rollout shows only in the run.
    if loop.collector_stores and isinstance(collector, Collector) and loop.postproc is None:
        writes_steps_of_all_envs = not collector.extend_buffer or loop.buffer.storage.ndim > 1
        if writes_steps_of_all_envs and loop.facts.rows:
            yield from several_in_a_row(loop.facts, loop.envs)


def no_returns(key: object) -> Cause:
    """Return the cause for a trainer that logs episode returns from ``key``, and finds none."""
    return Cause(
        f"the trainer logs {key!r}, which the environment does not give",
        f"Append RewardSum(['reward'], [{key!r}]) to it, or build the trainer with the right "
        "episode_reward_key, or with log_rewards=False.",
    )


@rule("missing episode returns", "wrong", "off-policy", so="logging will crash.")
def missing_returns(loop: Forecast) -> Iterator[Cause]:
    """The trainer logs a sum of rewards that the environment does not give."""
    may_be_added = loop.postproc is not None or loop.facts.user_ops("batch_process")
    if loop.env is None or may_be_added:
        return
    key = unravel_key(getattr(loop.trainer, "episode_reward_key", "reward_sum"))
    loggers = loop.facts.of_type(LogScalar, "pre_steps_log", "post_optim_log")
    is_logged = any(unravel_key(op.function.key) == unravel_key(("next", key)) for op in loggers)
    if is_logged and key not in loop.env.observation_keys + loop.env.reward_keys:
        yield no_returns(key)


@rule("growing logs", "unusual", "off-policy", so="its memory grows.", fixed_by_hook=True)
def growing_logs(loop: Forecast) -> Iterator[Cause]:
    """The trainer keeps every logged value of a very long run in memory."""
    is_long = loop.rows and loop.trainer.total_frames > _MANY_ROLLOUTS * loop.rows
    if is_long and not loop.has_pacing:
        yield Cause("the trainer keeps every logged value", THROTTLE)


@rule("incomplete checkpoints", "unusual", "off-policy", so="a resumed run starts without it.")
def buffer_not_saved(loop: Forecast) -> Iterator[Cause]:
    """``save_trainer_file`` leaves out the buffer, and there is no throttle."""
    trainer = loop.trainer
    is_saved = trainer.checkpoint is not None or "replay_buffer" in loop.facts.modules
    if trainer.save_trainer_file is not None and not is_saved and not loop.facts.remote_learner:
        yield Cause("save_trainer_file alone leaves out the replay buffer", THROTTLE)


@rule("resumed with an empty buffer", "unusual", "off-policy", so="updates draw on very few rows.")
def buffer_not_loaded(loop: Forecast) -> Iterator[Cause]:
    """The checkpoint held no replay buffer."""
    if loop.has_pacing and loop.trainer.collected_frames and not len(loop.buffer):
        yield Cause(
            "the run was resumed with an empty replay buffer",
            "Resume from a checkpoint that holds the buffer.",
        )


@rule(
    "epsilon on resuming",
    "wrong",
    "off-policy",
    so="a resumed run explores too little.",
    fixed_by_hook=True,
)
def annealed_twice(loop: Forecast) -> Iterator[Cause]:
    """A resumed run would anneal epsilon twice."""
    resume_hook = loop.plan_of(ResumePlan)
    is_avoided = loop.has_pacing or resume_hook or loop.facts.remote_learner
    if loop.facts.anneals_epsilon and loop.trainer.checkpoint is not None and not is_avoided:
        yield Cause("the trainer anneals epsilon again for the frames of a checkpoint", THROTTLE)
