"""Draw the tutorials' pictures from small real runs: ``python docs/draw_tutorials.py``."""

import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.trainers.algorithms import PPOTrainer

import torchrl_ext as ext

CLIP, EPOCHS = 0.2, 30


def cartpole() -> tuple[GymEnv, ProbabilisticActor, ValueOperator]:
    """Return a seeded environment, with an untrained actor and critic."""
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    return env, actor, ValueOperator(MLP(4, 1, num_cells=[64]))


def estimates_and_steps(hook: type) -> tuple[list[int], int]:
    """Train on one rollout. Return the gradient steps made before each estimate, and in all."""
    env, actor, critic = cartpole()
    trainer = PPOTrainer.from_env(env, actor=actor, critic=critic, total_frames=1024)
    gae = ext.FastGAE(gamma=0.99, lmbda=0.95, value_network=critic)
    steps, estimates = [], []

    def estimator(batch: TensorDictBase) -> TensorDictBase:
        estimates.append(len(steps))
        return gae(batch)

    trainer.register_op("post_optim", lambda: steps.append(None))
    hook(estimator).register(trainer)
    trainer.train()
    return estimates, len(steps)


def draw_stages() -> Figure:
    hooks = [ext.RolloutValueHook, ext.EpochValueHook, ext.InLossValueHook]
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    axes = figure.subplots()
    for row, hook in enumerate(hooks):
        estimates, steps = estimates_and_steps(hook)
        axes.plot(range(1, steps + 1), [row] * steps, "s", color="0.7", markersize=9)
        axes.plot([made + 0.5 for made in estimates], [row] * len(estimates), "v", color="C3")
    axes.set_yticks(range(len(hooks)), [hook.__name__ for hook in hooks])
    axes.set(ylim=(2.6, -0.6), xticks=[1, 4, 8, 12, 16])
    axes.set_xlabel("gradient steps on one rollout, in four epochs")
    labels = ["gradient step", "advantages computed"]
    figure.legend(axes.lines[:2], labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def true_ratios(actor: ProbabilisticActor, rollout: TensorDictBase, detach: bool) -> torch.Tensor:
    """Train a copy of the actor. Return its ratios to the behaviour policy, as [epoch, row]."""
    actor = copy.deepcopy(actor)
    optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)
    stored, advantage = rollout["action_log_prob"], rollout["advantage"].flatten()
    ratios = []
    for _ in range(EPOCHS):
        log_prob = actor.get_dist(rollout.copy()).log_prob(rollout["action"])
        ratios.append((log_prob.detach() - stored).exp())
        ratio = (log_prob - (log_prob.detach() if detach else stored)).exp()
        objective = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        optimizer.zero_grad()
        (-objective.mean()).backward()
        optimizer.step()
    return torch.stack(ratios)


def draw_ratio() -> Figure:
    env, actor, critic = cartpole()
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        rollout = env.rollout(512, actor, break_when_any_done=False)
    ext.FastGAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)(rollout)

    figure = Figure(figsize=(8, 3), layout="constrained")
    panels, epochs = figure.subplots(1, 2, sharey=True), range(1, EPOCHS + 1)
    for axes, kind in zip(panels, ["stored", "detached"], strict=True):
        ratios = true_ratios(actor, rollout, detach=kind == "detached")
        low, median, high = ratios.quantile(torch.tensor([0.05, 0.5, 0.95]), dim=1)
        axes.fill_between(epochs, low, high, alpha=0.3, label="90% of actions")
        axes.plot(epochs, median, label="median")
        axes.hlines([1 - CLIP, 1 + CLIP], 1, EPOCHS, "black", "dotted", label="clip range")
        axes.set(title=f"{kind} old log-probability", xlabel="epoch")
    panels[0].set_ylabel("ratio to the behaviour policy")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_schedule() -> Figure:
    total, warm_up, sync_every = 40, 8, 10
    schedule = ext.UpdateSchedule(train_freq=4, learning_starts=warm_up)
    steps = range(1, schedule.updates_due(total) + 1)
    events = {
        "transition stored": (range(1, total + 1), ".", "0.4"),
        "gradient step": ([schedule.transition_of(step) for step in steps], "s", "C0"),
        "target sync": (range(sync_every, total + 1, sync_every), "D", "C3"),
    }
    figure = Figure(figsize=(8, 2), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(0, warm_up + 0.5, color="0.92")
    axes.text(warm_up / 2, 1, "warm-up", ha="center", va="center", style="italic")
    for row, (transitions, marker, color) in enumerate(events.values()):
        axes.plot(transitions, [row] * len(transitions), marker, color=color, markersize=8)
    axes.set_yticks(range(len(events)), list(events))
    axes.set(xlim=(0, total + 1), ylim=(2.6, -0.6), xlabel="transitions")
    axes.set_title("train_freq=4, and a sync every 10 transitions", size="medium")
    return figure


if __name__ == "__main__":
    folder = Path(__file__).with_name("tutorials")
    draw_stages().savefig(folder / "stages.png", dpi=110)
    draw_ratio().savefig(folder / "ratio.png", dpi=110)
    draw_schedule().savefig(folder / "schedule.png", dpi=110)
