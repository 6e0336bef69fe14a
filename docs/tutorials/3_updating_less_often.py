"""
Updating less often
===================

An off-policy learner has three clocks: transitions collected, updates made, and syncs of the target
network. On a CPU the updates take most of the time, so it pays to make fewer.
"""

import time
import warnings

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.data import Categorical, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import FastUpdateHook, TargetSyncHook, ThrottledOptimizerHook, VectorCollector

warnings.filterwarnings("ignore", "DQNTrainer is an experimental|The '.*' hook stage")
torch.set_num_threads(1)


def make_trainer(transitions: int, rollout: int) -> DQNTrainer:
    torch.manual_seed(0)
    network, spec = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), Categorical(2)
    actor = QValueActor(network, in_keys=["observation"], spec=spec)
    greedy, loss = EGreedyModule(spec, 1.0, 0.05, 2_000), DQNLoss(actor, action_space=spec)
    env = gym.make_vec("CartPole-v1", 1, vectorization_mode="sync")
    return DQNTrainer(
        collector=VectorCollector(
            env, TensorDictSequential(actor, greedy), frames_per_batch=rollout
        ),
        total_frames=transitions,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=2e-3),
        replay_buffer=TensorDictReplayBuffer(storage=LazyTensorStorage(transitions), batch_size=64),
        target_net_updater=HardUpdate(loss),
        greedy_module=greedy,
        seed=0,
        progress_bar=False,
        enable_logging=False,
    )


# %%
# One timeline
# ------------
# Here is a tiny run, with an update every 4 transitions after the first 8, and a sync every 10
# transitions. Every transition is stored, also during warm-up. On a tie the update comes first.

trainer = make_trainer(transitions=40, rollout=1)
throttle = ThrottledOptimizerHook(train_freq=4, learning_starts=8)
throttle.register(trainer)
TargetSyncHook(every=10, unit="transitions").register(trainer)

events = {"transitions stored": [], "updates": [], "target syncs": []}


def note(name: str) -> None:
    events[name].append(throttle.transitions)


class NotedUpdate(HardUpdate):
    def step(self) -> None:
        super().step()
        note("target syncs")


trainer.target_net_updater = NotedUpdate(trainer.loss_module)
trainer.register_op(
    "post_steps", lambda: events["transitions stored"].append(len(trainer.replay_buffer))
)
trainer.register_op("post_optim", lambda: note("updates"))
trainer.train()

figure, axes = plt.subplots(figsize=(8, 2.2), layout="constrained")
axes.eventplot(list(events.values()), colors=["0.6", "C0", "C3"], linelengths=0.7, linewidths=2.5)
axes.axvspan(0, 8.4, color="0.92", zorder=0)
axes.set(
    yticks=range(3), yticklabels=list(events), xlabel="transition (shaded: warm-up)", xlim=(0, 41)
)
axes.invert_yaxis()
plt.show()

# %%
# Two units
# ---------
# "Sync every 1,000 steps" means two things, and they agree only at one update per transition::
#
#     updates between syncs = transitions between syncs * gradient_steps / train_freq
#
# When you change ``train_freq``, the interval stays put in the unit that you named, and moves in
# the other. In ``"updates"``, the network gets as many gradient steps to fit each target. In
# ``"transitions"``, values spread backwards as fast per unit of experience. So ``unit`` has no
# default.

for train_freq in (1, 4, 16):
    for unit in ("transitions", "updates"):
        trainer, sync = make_trainer(1, 1), TargetSyncHook(every=1_000, unit=unit)
        ThrottledOptimizerHook(train_freq=train_freq).register(trainer)
        sync.register(trainer)
        print(f"train_freq={train_freq:<2}  {sync.describe()}")

# %%
# Speed against sample efficiency
# -------------------------------
# Now the same 10,000 transitions at three rates. Throttling does not batch experience: an update
# still draws 64 rows, so at ``train_freq=16`` the learner sees a sixteenth as many samples.


def learn(train_freq: int) -> torch.Tensor:
    """Return the transition, the second and the return at the end of each episode."""
    trainer, episodes = make_trainer(10_000, rollout=train_freq), []
    ThrottledOptimizerHook(train_freq=train_freq, learning_starts=256).register(trainer)
    TargetSyncHook(every=200, unit="transitions").register(trainer)
    FastUpdateHook().register(trainer)

    def note_episodes(rollout: TensorDictBase) -> None:
        for value in rollout["next", "episode_reward"][rollout["next", "done"]].tolist():
            episodes.append((trainer.collected_frames, time.perf_counter() - began, value))

    trainer.register_op("pre_steps_log", note_episodes)
    began = time.perf_counter()
    trainer.train()
    print(
        f"train_freq={train_freq:<2}  {10_000 / (time.perf_counter() - began):5.0f} transitions/s"
    )
    return torch.tensor(episodes)


figure, panels = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for train_freq in (1, 4, 16):
    smooth = learn(train_freq).unfold(0, 10, 1).mean(-1)
    for column, axes in enumerate(panels):
        axes.plot(smooth[:, column], smooth[:, 2], label=f"train_freq={train_freq}")
panels[0].set(xlabel="transitions", ylabel="return, mean of 10 episodes")
panels[1].set(xlabel="seconds")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
plt.show()

# %%
# This is one seed, and DQN is noisy, so take the shapes and not the ranking. If transitions are
# dear, as on a robot, the left panel counts, and more updates learn sooner. If they are cheap, the
# right one does: there a faster run has to make up for learning less from each transition.
