"""
When are advantages computed?
=============================

PPO makes several passes over each rollout, and its critic changes all the while. So the advantages
depend on *when* the critic is asked. We train on one rollout three times, with only that changed.
"""

import time
import warnings

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.envs import GymEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import EpochValueHook, FastGAE, InLossValueHook, RolloutValueHook

warnings.filterwarnings("ignore", "PPOTrainer is an experimental|The '.*' hook stage")
torch.set_num_threads(1)
ROWS, MINIBATCH, EPOCHS = 512, 128, 4


def train(hook: type) -> dict:
    """Train on one rollout, and note each call of the estimator."""
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, in_keys=["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64]))
    trainer = PPOTrainer.from_env(
        env,
        actor=actor,
        critic=critic,
        total_frames=ROWS,
        frames_per_batch=ROWS,
        minibatch_size=MINIBATCH,
        num_epochs=EPOCHS,
        learning_rate=0.02,
        progress_bar=False,
    )
    gae = FastGAE(gamma=0.99, lmbda=0.95, value_network=critic)
    run = {"events": [], "latest": torch.zeros(ROWS), "rows": 0, "seconds": [], "critic": critic}

    def number_rows(rollout: TensorDictBase) -> None:
        run["rollout"] = rollout.set("row", torch.arange(ROWS)).clone()

    def estimator(batch: TensorDictBase) -> TensorDictBase:
        began = time.perf_counter()
        gae(batch)
        run["seconds"].append(time.perf_counter() - began)
        run["events"].append("estimate")
        run["latest"][batch["row"]] = batch["advantage"].flatten()
        run["rows"] += len(batch)
        return batch

    trainer.register_op("batch_process", number_rows)
    trainer.register_op("post_optim", lambda: run["events"].append("update"))
    hook(estimator).register(trainer)
    trainer.train()
    return run


train(RolloutValueHook)  # a first run pays for one-off imports
runs = {hook.__name__: train(hook) for hook in (RolloutValueHook, EpochValueHook, InLossValueHook)}

# %%
# The three stages
# ----------------
# Each row is what one trainer really did. In the loss, minibatches are made of whole trajectories,
# which seldom fill one, so there are a few more updates.

figure, axes = plt.subplots(figsize=(8, 2.4), layout="constrained")
for row, run in enumerate(runs.values()):
    is_update = torch.tensor([event == "update" for event in run["events"]])
    done = is_update.cumsum(0)
    axes.plot(done[is_update], [row] * int(is_update.sum()), "s", color="0.7", markersize=9)
    axes.plot(done[~is_update] + 0.5, [row] * int((~is_update).sum()), "v", color="C3")
axes.set(yticks=range(3), yticklabels=list(runs), ylim=(2.6, -0.6), xticks=[1, 5, 10, 15, 20])
axes.set_xlabel("updates on one rollout")
figure.legend(
    axes.lines[:2], ["update", "advantages computed"], loc="outside upper center", ncols=2
)
plt.show()

# %%
# The same rollout under each
# ---------------------------
# These are the advantages that the last epoch used. Each tooth is an episode. As the critic learns
# that states are worth something, the later estimates sink. The rollout's stay as they were.

figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
for name, run in runs.items():
    axes.plot(run["latest"][:150], label=name)
axes.set(xlabel="step of the rollout", ylabel="advantage in the last epoch")
figure.legend(loc="outside upper center", ncols=3)
plt.show()

# %%
# What each costs
# ---------------
# The epoch and in-loss hooks run the critic on as many rows, but the latter does so in many small
# calls, and each call has a fixed cost.

for name, run in runs.items():
    calls, milliseconds = len(run["seconds"]), 1000 * sum(run["seconds"])
    print(f"{name:17} calls: {calls:2}   rows: {run['rows']:4}   {milliseconds:4.1f} ms")

# %%
# What repeated normalisation changes
# -----------------------------------
# Even fixed advantages move if the loss normalises each minibatch, because a row meets other
# neighbours in each epoch. A row near the mean can be encouraged in one epoch and discouraged in
# the next.

fixed = runs["RolloutValueHook"]["latest"]
seen = torch.zeros(EPOCHS, ROWS)
for epoch in range(EPOCHS):
    for rows in torch.randperm(ROWS).split(MINIBATCH):
        seen[epoch, rows] = (fixed[rows] - fixed[rows].mean()) / fixed[rows].std()
flips = (seen.amin(0) < 0) & (seen.amax(0) > 0)
print(f"A row's advantage varies by {seen.std(0).mean():.2f} standard deviations between epochs,")
print(f"and {flips.float().mean():.0%} of rows change sign.")

# %%
# A fixed target wants the rollout stage
# --------------------------------------
# PPO's objective only pushes each action up or down, within a clip range, so it can take fresher
# advantages, and :doc:`it learns no worse with them </learning>`. That makes ``EpochValueHook`` a
# good default.
#
# Some objectives instead *fit* something to the advantage: a log-ratio to ``advantage / beta``,
# say, or a head that predicts it. Several epochs then approach one optimum only if the target holds
# still. Here is how far it had moved by the last epoch:

for name, run in runs.items():
    moved = (run["latest"] - fixed).abs().mean() / fixed.std()
    print(f"{name:17} {moved:.2f} standard deviations")

# %%
# ``RolloutValueHook`` removes both movements. It computes once, and it takes normalisation over
# from the loss and does that once too.
#
# What shuffled in-loss GAE does
# ------------------------------
# If a TorchRL loss finds no advantage in a minibatch, it runs GAE there. After a replay buffer the
# rows are shuffled, so GAE sums over transitions that have nothing to do with each other. Nothing
# raises. ``InLossValueHook`` avoids this by drawing whole trajectories, and ``explain(trainer)``
# tells you if a trainer has the fault.

rollout, critic = runs["RolloutValueHook"]["rollout"], runs["RolloutValueHook"]["critic"]
gae, order = GAE(gamma=0.99, lmbda=0.95, value_network=critic), torch.randperm(ROWS)
with torch.no_grad():
    right = gae(rollout.clone())["advantage"][order].flatten()
    wrong = torch.cat(
        [gae(rollout[rows])["advantage"] for rows in order.split(MINIBATCH)]
    ).flatten()

figure, axes = plt.subplots(figsize=(5, 4), layout="constrained")
axes.plot(right, wrong, ".", alpha=0.5)
axes.axline((0, 0), slope=1, color="black", linewidth=1)
correlation = torch.corrcoef(torch.stack([right, wrong]))[0, 1]
axes.set(
    xlabel="GAE in time order",
    ylabel="GAE on shuffled rows",
    title=f"correlation {correlation:.2f}",
)
plt.show()
