"""Reported faults between the rollout and the minibatch: storing and sampling."""

from functools import partial

import numpy as np
import torch
from torchrl import data, envs, modules, objectives, trainers
from torchrl.trainers import (
    ReplayBufferTrainer,
    Trainer,
    algorithms,
)

from tests import off_policy, tiny
from tests.checks.faults import batched
from tests.checks.faults.parts import (
    BATCH,
    FRAMES,
    ROWS,
    Slide,
    common,
    ddpg_with_replay,
    dqn,
    dqn_with_replay,
    dqn_with_targets,
    gae_for,
    mlp,
    ppo,
    ppo_with_estimator,
    q_learning,
    recurrent,
    wrap,
)
from tests.checks.faults.reports import (
    CLEANRL,
    GITHUB,
    RLLIB,
    SB3,
    TORCHRL,
    any_of,
    fault,
    loosely_near,
    near,
)
from torchrl_ext import TrajectorySampler


@fault(
    f"{SB3}/issues/743",
    r"observations?\b.*(normali[sz]|scale|differ|not (the same|those|what))"
    r"|(normali[sz]\w+|raw|different) observation|ObservationNorm",
)
def samples_are_not_normalised(mistake):
    """The policy acts on normalised observations, and the buffer gives the loss raw ones."""
    norm = partial(envs.ObservationNorm, loc=2.0, scale=3.0, standard_normal=True)
    keys = ["observation", ("next", "observation")]
    env = wrap().append_transform(norm(in_keys=["observation"]))
    stores_raw = norm(in_keys=[] if mistake else keys, in_keys_inv=keys)
    buffer = off_policy.make_buffer(batch_size=BATCH, transform=stores_raw)
    return dqn(algorithms.DQNTrainer, env, buffer=buffer)


@fault(f"{CLEANRL}/issues/460", r"(final|terminal|reset) obs|next.{0,5}obs.*(reset|next episode)")
def next_observation_from_next_row(mistake):
    """The user took each next observation from the following row, even after a truncation."""

    def share_observations(batch):
        following, after = batch["observation"][:, 1:], batch["next"][:, :-1]
        final = torch.where(after["done"], after["observation"], following)
        batch["next", "observation"][:, :-1] = following if mistake else final
        return batch

    return batched.throttled(batched.dqn(batched.timed(), postproc=share_observations))


@fault(
    f"{RLLIB}/issues/23907", r"shuffl|align|permut|advantage.*(other|wrong|different) (row|step)"
)
def shuffle_misses_cached_columns(mistake):
    """The user shuffled the rollout, and kept its advantages and targets in the old order."""

    def shuffle(batch):
        rows = batch.reshape(-1)
        cached = rows.select("advantage", "value_target")
        rows = rows[torch.randperm(len(rows))]
        return rows.update(cached) if mistake else rows

    loss = batched.ppo_loss()
    trainer = batched.plain_ppo(loss, batched.collect(batched.Slide(), loss.actor_network))
    trainer.register_op("process_optim_batch", shuffle)
    return trainer


@fault(f"{RLLIB}/pull/8082", r"priorit|td.error")
def priorities_never_updated(mistake):
    """The user wired up a prioritized buffer by hand, and never sent it the TD errors."""
    trainer, storage = (
        batched.plain_dqn(batched.ROLLOUT // 8),
        data.LazyTensorStorage(batched.FRAMES),
    )
    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=storage, batch_size=16
    )
    hook = trainers.ReplayBufferTrainer(buffer, flatten_tensordicts=True)
    trainer.register_op("batch_process", hook.extend)
    trainer.register_op("process_optim_batch", hook.sample)
    if not mistake:
        trainer.register_op("post_loss", hook.update_priority)
    updater = objectives.SoftUpdate(trainer.loss_module, tau=0.1)
    trainer.register_op("post_optim", trainers.TargetNetUpdaterHook(updater))
    return trainer


@fault(
    f"{TORCHRL}/pull/1953",
    r"CatFrames|frame.?stack|stack\w*.*(episode|reset)|(previous|earlier|last) episode",
)
def stored_frames_stack_across_resets(mistake):
    """The buffer's frame stacks are rebuilt without the resets that the policy's stacks obey."""

    def restack(rollout):
        now = rollout["observation"]
        before = torch.cat([rollout["stack"][:1, :3], now[:-1]])
        before = before if mistake else torch.where(rollout["is_init"], now, before)
        return rollout.copy().set("stack", torch.cat([before, now], -1))

    frames = envs.CatFrames(2, dim=-1, in_keys=["observation"], out_keys=["stack"])
    env = envs.TransformedEnv(wrap(), envs.Compose(envs.InitTracker(), frames))
    buffer = off_policy.make_buffer(batch_size=BATCH)
    buffer.append_transform(restack, invert=True)
    actor = modules.QValueActor(mlp(6, 2), in_keys=["stack"], spec=env.action_spec)
    return q_learning(env, actor, buffer=buffer)


class Reach(Slide):
    """Steps along a line at a cost of 1, and terminates at the goal. Shows place, goal and gap."""

    def reset(self, **kwargs):
        self.place, self.age = self.np_random.integers(-2, 3), 0
        self.goal = self.place + self.np_random.choice([-3, -2, 2, 3])
        return self.view(), {}

    def view(self):
        return np.float32([self.place, self.goal, self.goal - self.place])

    def step(self, action):
        self.place, self.age = self.place + 2 * int(action) - 1, self.age + 1
        reached = bool(self.place == self.goal)
        return self.view(), reached - 1.0, reached, self.age >= 5, {}


@fault(f"{SB3}/issues/627", r"(relabel|hindsight|\bHER\b|goal).*(done|terminat)")
def relabelled_goal_does_not_terminate(mistake):
    """Hindsight replay rewrites the goal and the reward, and keeps the old done flags."""

    def relabel(batch):
        chosen, after = torch.rand(len(batch)) < 0.5, batch["next"]
        goal = after["observation"][chosen, 0]
        for seen in (batch["observation"], after["observation"]):
            seen[chosen, 1], seen[chosen, 2] = goal, goal - seen[chosen, 0]
        after["reward"][chosen] = 0.0
        if not mistake:
            after["terminated"][chosen] = after["done"][chosen] = True
        return batch

    buffer = off_policy.make_buffer(batch_size=BATCH)
    buffer.append_transform(relabel)
    return dqn(Trainer, wrap(Reach()), buffer=buffer)


@fault(
    f"{TORCHRL}/pull/1762",
    r"(terminal|terminat\w+|last|final|done) (step|row|transition)s?.*(never|not|none)"
    r"|(no|never).*(terminal|terminat|last step)",
)
def last_steps_are_never_sampled(mistake):
    """A slice's last row serves only as a successor, so no episode's last step is trained on."""
    pairs = {
        "sampler": data.SliceSampler(slice_len=2, truncated_key=None),
        "batch_size": 2 * BATCH,
    }
    buffer = off_policy.make_buffer(**pairs if mistake else {"batch_size": BATCH})
    trainer = dqn(Trainer, wrap(), buffer=buffer)
    if mistake:
        trainer.register_op("process_optim_batch", lambda batch: batch[::2])
    return trainer


@fault(
    f"{RLLIB}/pull/2996",
    r"(recurrent|GRU|RNN).*(shuffl|order|consecutive|sequence)|shuffl.*(recurrent|GRU|RNN)",
)
def recurrent_policy_on_shuffled_rows(mistake):
    """PPO shuffles single rows, and the GRU reads each minibatch as a sequence."""
    sampler = data.SamplerWithoutReplacement() if mistake else TrajectorySampler(slice_len=4)
    buffer = tiny.make_buffer(ROWS, BATCH, sampler=sampler)
    return ppo(*recurrent(wrap()), buffer=buffer, frames=3 * ROWS)


@fault(
    f"{GITHUB}/bmazoure/ppo_jax/issues/1",
    any_of(
        near(r"epoch", r"(only|after|just) (the |its )?(one|1|first|a single) (mini.?)?batch"),
        near(r"epoch", r"(ends?|stops?) early|cut short|(covers?|sees?|uses?) only"),
        near(
            r"rollout|collected|rows|transitions",
            r"(never|not) (been )?(trained on|sampled|used in|reach\w* the loss|seen by the loss)",
        ),
        near(
            r"epoch", r"(quarter|part|fraction|25 ?%|12 of) (of )?(the )?(48 )?(rows|rollout|data)"
        ),
    ),
)
def epoch_ends_after_one_minibatch(mistake):
    """A return sits inside PPO's minibatch loop, so each epoch trains on a quarter of the rows."""

    def minibatches(rollout):
        for rows in torch.randperm(len(rollout)).split(BATCH):
            yield rollout[rows]
            if mistake:
                return

    loss, epochs = tiny.ppo_loss(normalize_advantage=True), []
    parts = common(wrap(), loss.actor_network, loss, rows=4 * BATCH)
    trainer = Trainer(**parts, optim_steps_per_batch=None, num_epochs=2)

    def start(rollout):
        epochs[:] = [minibatches(rollout)]
        return rollout

    trainer.register_op("batch_process", gae_for(loss))
    trainer.register_op("pre_epoch", start)
    trainer.register_op("process_optim_batch", lambda rollout: next(epochs[0]))
    return trainer


@fault(
    f"{GITHUB}/Shmuma/ptan/issues/25",
    any_of(
        r"(stor|writ|add|insert)\w* (\w+ ){0,6}(twice|more than once|two times)",
        near(r"buffer|storage|stored", r"duplicat|two copies|twice"),
        r"duplicated? (rows?|transitions?|steps?)",
        r"stor\w+ ([\w-]+ ){0,6}(once more|again|a second time)",
    ),
)
def step_before_the_last_is_stored_twice(mistake):
    """The flush at an episode's end stores its second-last transition once more."""

    class Replay(ReplayBufferTrainer):
        def extend(self, batch):
            done, rows = batch["next", "done"].squeeze(-1), []
            for row in range(len(batch)):
                if mistake and row and done[row] and not done[row - 1]:
                    rows.append(row - 1)
                rows.append(row)
            super().extend(batch[torch.tensor(rows)])
            return batch

    return dqn_with_replay(replay=Replay(off_policy.make_buffer(batch_size=BATCH)))


@fault(
    f"{GITHUB}/medipixel/rl_algorithms/pull/94",
    any_of(
        near(
            r"cursor|write (index|position|pointer)", r"stuck|(not|never|stops?) (advanc|mov|wrap)"
        ),
        r"(overwrit|writ)\w+ (\w+ ){0,4}(the same|one|a single) (slot|row|index|position)",
        near(
            r"buffer|storage",
            r"(stop\w*|no longer) (tak|stor|accept|receiv|keep)|(not|never) (\w+ )?(evict|replaced)"
            r"|(keeps|holds) (only )?(its |the )?(old|first|earl)",
        ),
        near(
            r"(new|recent|fresh|collected|latest)\w* (rows|transitions|data|rollouts?|steps)",
            r"(never|not|no longer) (\w+ )?(stored|kept|sampled|reach|enter|in the buffer)"
            r"|\blost\b|missing from|overwritten",
        ),
        near(r"cursor|write (index|position|pointer)", r"stays|frozen|constant"),
    ),
)
def full_buffer_stops_advancing(mistake):
    """Once the buffer is full, its write index stays put, so each new row replaces the last."""

    class Writer(data.TensorDictRoundRobinWriter):
        def add(self, row):
            cursor, full = self._cursor, len(self._storage) == self._storage.max_size
            index = super().add(row)
            if mistake and full:
                self._cursor = cursor
            return index

    class Replay(ReplayBufferTrainer):
        def extend(self, batch):
            for row in batch.clone().unbind(0):
                self.replay_buffer.add(row)
            return batch

    return dqn_with_replay(
        replay=Replay(off_policy.make_buffer(4 * ROWS, batch_size=BATCH, writer=Writer()))
    )


@fault(
    f"{GITHUB}/Toni-SM/skrl/pull/147",
    any_of(
        r"(same|identical) (mini.?batch|batch|sample|rows|transitions) (\w+ ){0,4}"
        r"(updates?|steps?|again|times|reused)",
        r"(updates?|steps?) (\w+ ){0,4}(the same|identical) (mini.?batch|batch"
        r"|sample|rows|transitions)",
        near(r"mini.?batch|\bsample\b", r"\breus|\brepeat|not (re.?sampled|drawn again|redrawn)"),
        r"sampl\w+ (only )?(once|outside)",
        r"(updates|steps) (\w+ ){0,4}(see|use|share|train on) (one|a single) (mini.?)?batch",
    ),
)
def one_sample_serves_every_update(mistake):
    """DDPG samples before its loop of gradient steps, so all steps of a round see one minibatch."""

    class Replay(ReplayBufferTrainer):
        def extend(self, batch):
            self.drawn = None
            return super().extend(batch)

        def sample(self, batch):
            if self.drawn is None or not mistake:
                self.drawn = super().sample(batch)
            return self.drawn.clone()

    return ddpg_with_replay(replay=Replay(off_policy.make_buffer(batch_size=BATCH)))


@fault(
    f"{GITHUB}/takoika/PrioritizedExperienceReplay/issues/1",
    any_of(
        near(
            r"importance|priority_weight|\bIS.weight",
            r"invert|reciprocal|revers|wrong (sign|way|direction)|exponent|upside|amplif"
            r"|(grow|rise|increase)s? with",
        ),
        near(r"weights?", r"(grow|rise|increase)s? with (the |their |its )?(priorit|probabilit)"),
        r"sign of .?beta",
        near(r"weights?\b", r"exponent.{0,20}sign|(larger|higher) for .{0,30}(priorit|more often)"),
    ),
)
def importance_weights_are_inverted(mistake):
    """The weights' exponent has the wrong sign, so rows that are drawn more also count more."""

    class Replay(ReplayBufferTrainer):
        def sample(self, batch):
            drawn = super().sample(batch)
            weight = drawn["priority_weight"] ** (-1 if mistake else 1)
            return drawn.set("priority_weight", weight / weight.max())

    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=1.0, storage=data.LazyTensorStorage(FRAMES), batch_size=BATCH
    )
    return dqn_with_replay(replay=Replay(buffer))


@fault(
    f"{GITHUB}/assume-framework/assume/pull/855",
    any_of(
        loosely_near(
            r"rows?\b|slots?\b|entries|transitions?|samples?",
            r"(never|not) (been |yet )?(written|wrote|filled|collected|stored)|unwritten|unfilled"
            r"|uninitiali[sz]ed|\bempty|\bblank|all.zeros?|(not|never) come from (the|any) "
            r"(collector|rollout|env)|no (rollout|collected \w+) (had|held|has|match|contain)",
        ),
        loosely_near(r"\bfull\b", r"too (early|soon)|premature|before it is"),
    ),
)
def buffer_is_full_too_early(mistake):
    """The ring tests for its end after it has moved on, so it samples slots it never wrote."""

    class Ring:
        size, cursor, full, rows = 4 * ROWS, 0, False, None

        def extend(self, rollout):
            if self.rows is None:
                self.rows = torch.zeros_like(rollout[0].expand(self.size).clone())
            self.rows[self.cursor : self.cursor + len(rollout)] = rollout
            self.cursor += len(rollout)
            if self.cursor + (len(rollout) if mistake else 0) >= self.size:
                self.cursor, self.full = 0, True
            return rollout

        def sample(self, rollout):
            return self.rows[torch.randint(self.size if self.full else self.cursor, (BATCH,))]

    return dqn_with_targets(ring=Ring())


@fault(
    f"{GITHUB}/ucl-dark/pax/pull/109",
    any_of(
        r"(not|never|n't|without|no) (\w+ )?(re)?shuffl|unshuffled|shuffle ?= ?False",
        loosely_near(
            r"mini.?batch|epochs?\b",
            r"(same|fixed|collection|time) order|consecutive (rows|steps|transitions)|contiguous",
        ),
        loosely_near(r"epochs?\b", r"(same|identical) mini.?batches"),
    ),
)
def minibatches_are_not_shuffled(mistake):
    """PPO cuts the rollout in the order of collection, so each epoch has the same minibatches."""
    sampler = data.SamplerWithoutReplacement(shuffle=not mistake)
    return ppo_with_estimator(buffer=tiny.make_buffer(ROWS, BATCH, sampler=sampler))
