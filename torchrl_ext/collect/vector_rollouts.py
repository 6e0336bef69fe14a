"""Make the rollouts of a ``VectorCollector``: its loop of acting, stepping and storing."""

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_ext.collect.actor import Actor
from torchrl_ext.collect.arrays import Arrays
from torchrl_ext.collect.buffer import RolloutBuffer
from torchrl_ext.collect.vector_env import (
    ONLY_RESET,
    RETURN,
    REWARD,
    TERMINATED,
    TRUNCATED,
    EnvStepper,
    blank_signals,
)
from torchrl_ext.common.rollouts import DONE, next_key
from torchrl_ext.host.tensordicts import assemble

_NEXT_RETURN = next_key(RETURN)


def fill(buffer: RolloutBuffer, actor: Actor, stepper: EnvStepper, *, at_random: bool) -> None:
    """Step all environments until ``buffer`` is full.

    Args:
        buffer: An empty one. If a step raises, it holds the steps before that one.
        actor: The policy, which has started.
        stepper: The environments, which have started.
        at_random: Whether these are steps of the warm-up.
    """
    state, monitor = actor.recurrent_state, actor.monitor
    next_keys = [next_key(key) for key in stepper.observation]
    monitor.eager_calls += 1  # anything may have run since the last rollout
    for _ in range(buffer.capacity):
        step = actor.encode(stepper.observation)
        outputs = actor.act_randomly(stepper.observation) if at_random else actor.act(step)
        following, signals = stepper.step(actor.actions.to_env(outputs))
        if stepper.runs_user_code:
            monitor.eager_calls += 1
        if state.is_needed:
            restarts = signals[TERMINATED] | signals[TRUNCATED] | signals.get(ONLY_RESET, False)
            outputs = state.advance(outputs, restarts)
        step.update(zip(next_keys, actor.encode(following).values(), strict=True))
        buffer.append(step | signals | outputs)


def columns_of(buffer: RolloutBuffer) -> Arrays:
    """Return a full buffer's arrays, with the last dimension of size 1 that TorchRL expects."""
    columns = buffer.columns
    for key in (RETURN, REWARD, TERMINATED, TRUNCATED):
        columns[key] = columns[key][..., None]
    return columns


def to_rollout(columns: Arrays, actor: Actor) -> TensorDict:
    """Add the entries that follow from ``columns``, and return all as ``[envs, time]``."""
    done = columns[TERMINATED] | columns[TRUNCATED]
    derived: Arrays = {
        "done": np.zeros(done.shape, bool),
        "terminated": np.zeros(done.shape, bool),
        "truncated": np.zeros(done.shape, bool),
        DONE: done,
        _NEXT_RETURN: columns[RETURN] + columns[REWARD],
    }
    tensors = {key: torch.from_numpy(array) for key, array in (derived | columns).items()}
    for key in actor.bfloat16_keys & tensors.keys():
        tensors[key] = tensors[key].bfloat16()
    return assemble(tensors, done.shape[:2], names=[None, "time"])


def zero_rollout(actor: Actor, num_envs: int, length: int) -> TensorDict:
    """Return a rollout of zeros, for which a new ``actor`` acts on made-up observations."""
    observation = actor.observations.made_up(num_envs)
    actor.start(observation)
    encoded = actor.encode(observation)
    with actor.without_side_effects():
        outputs = actor.recurrent_state.advance(actor.act(encoded), np.zeros(num_envs, bool))
    following = {next_key(key): array for key, array in encoded.items()}
    buffer = RolloutBuffer([num_envs], length)
    buffer.append(encoded | following | blank_signals(num_envs) | outputs)
    return to_rollout(columns_of(buffer), actor).zero_()
