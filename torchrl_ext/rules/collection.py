"""Rules on the collector: it explores as asked, with the right weights, in its own environments."""

import math
from collections.abc import Iterator

from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ActionMask, EnvBase
from torchrl.modules import EGreedyModule
from torchrl.trainers import LogValidationReward

from torchrl_ext.common.networks import modules_of, modules_of_kind
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.host.environments import inside, layers
from torchrl_ext.loop.recognise import display_name
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.objects import names_looked_up, objects_in
from torchrl_ext.rules.parts import ExplorationSchedule, Parts, schedules_in
from torchrl_ext.rules.rule import Cause, rule
from torchrl_ext.rules.setup import callables_of, ids_of

_FLOAT32_ROUNDING = 1e-6  # exploration modules keep their values in float32
_EVALUATION_STAGES = ("post_optim", "post_steps", "post_steps_log", "pre_steps_log")


def _given_schedules(loop: Forecast) -> list[ExplorationSchedule]:
    """The schedules of the exploration modules that the trainer was built with."""
    greedy = getattr(loop.trainer, "greedy_module", None)
    return schedules_in([greedy, getattr(loop.trainer, "exploration_module", None)])


@rule("no exploration", "wrong", "any", so="the learner never sees what other actions would earn.")
def unused_explorer(loop: Forecast) -> Iterator[Cause]:
    """The trainer anneals an exploration module that is not in the collector's policy."""
    given, policy = _given_schedules(loop), loop.setup.policy
    # objects_in also finds a module that the policy calls from a function of the user's.
    if given and policy is not None and not schedules_in(objects_in(policy, nn.Module)):
        yield Cause(
            f"the trainer was given {given[0]}, and the collector's policy has no such module",
            "Put the exploration module last in the collector's policy: "
            "TensorDictSequential(actor, module).",
        )


@rule(
    "exploration not annealed",
    "wrong",
    "any",
    so="the policy stays more random than its schedule says.",
)
def constant_noise(loop: Forecast) -> Iterator[Cause]:
    """Nothing steps an exploration module whose first and last values differ."""
    setup, collector = loop.setup, loop.facts.collector
    # A collector's hook may step it, even in a worker.
    hooks = [getattr(collector, name, None) for name in ("pre_collect_hook", "post_collect_hook")]
    if loop.facts.anneals_epsilon or any(hooks):
        return
    held = objects_in([loop.postproc, callables_of(loop.facts.ops)], nn.Module)
    for schedule in (
        _given_schedules(loop) if setup.policy is None else schedules_in([setup.policy])
    ):
        now, last = schedule.read(), schedule.read("_end")
        may_be_stepped = schedule.module in held or setup.user_can_reach([schedule.module])
        if not (may_be_stepped or math.isclose(now, last, abs_tol=_FLOAT32_ROUNDING)):
            yield Cause(
                f"nothing steps {schedule}, which should decay from {now:.3g} to {last:.3g}",
                "Give DQNTrainer greedy_module=the module in the collector's policy, or call its "
                "step(frames) after every rollout. For a constant rate, make its first and last "
                "values equal.",
            )


@rule(
    "masked actions taken",
    "wrong",
    "any",
    so="the environment gets illegal actions, and the learner trains on them.",
)
def unmasked_noise(loop: Forecast) -> Iterator[Cause]:
    """The actor has an action mask, and its ``EGreedyModule`` has none."""
    setup = loop.setup
    keys = setup.mask_keys
    # An ActionMask transform masks the action spec, from which the random actions are drawn.
    if not keys or objects_in(setup.transforms, ActionMask):
        return
    for greedy in modules_of_kind(setup.policy, EGreedyModule):
        if greedy.action_mask_key is None and greedy.eps > 0:
            yield Cause(
                f"the actor reads {key_name(keys[0])!r}, and its EGreedyModule has no "
                "action_mask_key",
                "Give the EGreedyModule the actor's action_mask_key.",
            )


@rule(
    "one environment in every slot",
    "wrong",
    "any",
    so="each slot's step continues from another slot's.",
)
def shared_instance(loop: Forecast) -> Iterator[Cause]:
    """The slots of a batched environment share one instance."""
    return shared_slots(loop.setup)


def shared_slots(parts: Parts) -> Iterator[Cause]:
    """Yield a cause for each batched environment of ``parts`` whose slots share a simulator."""
    for layer in parts.simulators:
        innermost = [list(layers(slot))[-1] for slot in inside(layer)]
        if len(ids_of(innermost)) < len(innermost):
            yield Cause(
                f"the {len(innermost)} slots of a {type(layer).__name__} share one instance",
                "Have the function that makes an environment build a new one on every call.",
            )


@rule(
    "evaluation in the training environment",
    "wrong",
    "any",
    so="the episodes under way go on from another state than the policy has seen.",
)
def borrowed_environment(loop: Forecast) -> Iterator[Cause]:
    """An op plays episodes in the collector's environment.

    A sound op may hold that environment too, for a curriculum. So a user's op counts only if its
    code names ``rollout``, and it holds no other environment to call that on. The loop check sees
    the call itself.
    """
    if getattr(loop.facts.collector, "reset_at_each_iter", False):
        return
    training = ids_of(loop.setup.simulators)
    for op in loop.facts.at(*_EVALUATION_STAGES):
        if isinstance(op.function, LogValidationReward) or "rollout" in names_looked_up(
            callables_of([op])
        ):
            envs = ids_of(loop.setup.reached_by(op, EnvBase))
            if envs and envs <= training:
                yield Cause(
                    f"{display_name(op.function)} at {op.stage!r} runs episodes in the collector's",
                    "Build a second environment for evaluation.",
                )


@rule(
    "policy shared between threads",
    "wrong",
    "off-policy",
    so="the collector also acts with whatever the loss swaps in, such as the target's weights.",
    spoils="acting",
)
def shared_policy(loop: Forecast) -> Iterator[Cause]:
    """A collector's thread runs the loss's own modules, into which the loss swaps the target's
    weights.
    """
    collector = loop.facts.collector
    runs_in_a_thread = loop.facts.in_background and isinstance(collector, Collector)
    if not runs_in_a_thread:
        return
    acting = {part for part in modules_of(collector.policy) if list(part.parameters(recurse=False))}
    for name in ("actor_network", "value_network"):
        if acting.intersection(modules_of(getattr(loop.loss, name, None))):
            yield Cause(
                f"the collector's thread runs the very modules of the loss's {name}",
                "Give the collector copy.deepcopy(policy).",
            )
