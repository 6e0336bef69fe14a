"""Slow, plain answers in float64. Nothing here uses the package."""

import numpy as np
import torch


def close(actual, expected, tolerance=1e-4):
    actual = torch.as_tensor(actual).detach().double()
    expected = torch.as_tensor(expected).detach().double().reshape(actual.shape)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def _series(time_dim, *tensors):
    """Split tensors of one shape into time series, and return the way back."""
    arrays = [np.moveaxis(x.detach().double().numpy(), time_dim, -1) for x in tensors]
    shape = arrays[0].shape

    def restore(rows):
        return torch.tensor(rows, dtype=torch.float64).reshape(shape).movedim(-1, time_dim)

    return zip(*[x.reshape(-1, shape[-1]).tolist() for x in arrays], strict=True), restore


def gae(reward, value, next_value, done, terminated, gamma, lmbda, time_dim=-2):
    """The advantage by its definition: the discounted sum of TD errors to the trajectory's end."""
    tensors = torch.broadcast_tensors(reward, value, next_value, done, terminated)
    series, restore = _series(time_dim, *tensors)
    rows = []
    for rewards, values, next_values, dones, terminals in series:
        rows.append([])
        for start in range(len(rewards)):
            total = 0.0
            for t in range(start, len(rewards)):
                bootstrap = 0.0 if terminals[t] else gamma * next_values[t]
                total += (gamma * lmbda) ** (t - start) * (rewards[t] + bootstrap - values[t])
                if dones[t] or terminals[t]:
                    break
            rows[-1].append(total)
    return restore(rows)


def vtrace(ratio, reward, value, next_value, done, terminated, gamma):
    """V-trace's advantage with both thresholds at 1 (Espeholt et al. 2018, section 4)."""
    series, restore = _series(-2, ratio.clamp_max(1), reward, value, next_value, done, terminated)
    rows = []
    for rhos, rewards, values, next_values, dones, terminals in series:
        row, correction = [], 0.0
        for t in reversed(range(len(rewards))):
            later = next_values[t] + (0.0 if dones[t] else correction)
            correction = rhos[t] * (rewards[t] + (0 if terminals[t] else gamma * later) - values[t])
            row.append(correction)
        rows.append(row[::-1])
    return restore(rows)


@torch.no_grad()
def values(critic, rollout, key="state_value"):
    """A feed-forward critic's values and next values, from two separate passes."""
    sides = (side.select(*critic.in_keys).reshape(-1) for side in (rollout, rollout["next"]))
    return [critic(side.clone())[key].unflatten(0, rollout.batch_size) for side in sides]


def gae_from_values(rollout, value, next_value, gamma, lmbda, *, reward="reward"):
    """Time is the last batch dimension. Agents share the rewards and flags that are not theirs."""
    signals = [rollout["next"][key] for key in (reward, "done", "terminated")]
    reward, *flags = (x if x.ndim == value.ndim else x.unsqueeze(-2) for x in signals)
    return gae(reward, value, next_value, *flags, gamma, lmbda, rollout.ndim - 1)


def rollout_gae(critic, rollout, gamma, lmbda, *, key="state_value", reward="reward"):
    return gae_from_values(rollout, *values(critic, rollout, key), gamma, lmbda, reward=reward)


@torch.no_grad()
def recurrent_values(critic, rollout):
    """Step the bare torch RNN of ``tiny.recurrent_critic`` through an [env, time] rollout."""
    module, head = critic[0], critic[1].module
    rnn = module.lstm if hasattr(module, "lstm") else module.gru
    state_keys = module.in_keys[1:-1]
    value, next_value = torch.zeros(2, *rollout.batch_size, 1)
    for env, t in np.ndindex(*rollout.batch_size):
        step = rollout[env, t]
        if t == 0 or step["is_init"]:
            state = [step.get(key, torch.zeros(1, rnn.hidden_size)) for key in state_keys]
            state = tuple(state) if len(state) > 1 else state[0]
        out, state = rnn(step["observation"][None], state)
        value[env, t] = head(out[0])
        next_value[env, t] = head(rnn(step["next", "observation"][None], state)[0][0])
    return value, next_value


def standardized(x, dim=None):
    return (x - x.mean(dim, keepdim=True)) / x.std(dim, keepdim=True)


def timeline(transitions, rate, starts=0, every=None, unit=None):
    """Walk through the transitions one at a time, and list the updates and syncs of each.

    ``rate`` is (train_freq, gradient_steps), or a Fraction of updates per transition. The result
    holds ("update", t) and ("sync", t). With no interval, a sync follows each update.
    """
    events, credit, updates = [], 0, 0
    for t in range(1, transitions + 1):
        if t > starts and isinstance(rate, tuple):
            credit += rate[1] if t % rate[0] == 0 else 0
        elif t > starts:
            credit += rate
        while credit >= 1:
            credit, updates = credit - 1, updates + 1
            events.append(("update", t))
            if every is None or (unit == "updates" and updates % every == 0):
                events.append(("sync", t))
        if unit == "transitions" and t % every == 0:
            events.append(("sync", t))
    return events


def pieces(steps, slice_len=None):
    """Group (row, trajectory) pairs that are in time order, and cut each group into slices."""
    whole = {}
    for row, trajectory in steps:
        whole.setdefault(trajectory, []).append(row)
    size = slice_len or len(steps)
    return sorted(rows[n : n + size] for rows in whole.values() for n in range(0, len(rows), size))
