"""Train PPO on a team of agents that must meet, with a reward for each and one shared done flag."""

import sys

import torch
from common.console import hide_routine_warnings
from common.flags import Parser, positive
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, StepCounter, set_exploration_type
from torchrl.modules import MLP, IndependentNormal, MultiAgentMLP, ProbabilisticActor
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import (
    EpisodeStatsHook,
    EpochValueHook,
    FastCollectHook,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    explain,
)

HOOKS = {"rollout": RolloutValueHook, "epoch": EpochValueHook, "in-loss": InLossValueHook}
NUM_ENVS = 32
AGENTS = 3
EPISODE_STEPS = 25
ROLLOUTS = 15
OBSERVATION = ("agents", "observation")
ACTION = ("agents", "action")
REWARD = ("agents", "reward")


class Rendezvous(EnvBase):
    """Each agent sees its offset from the team's centre, and pays for its distance from there."""

    def __init__(self) -> None:
        super().__init__(batch_size=[NUM_ENVS])

        def per_agent(name: str, size: int) -> Composite:
            group = Composite({name: Unbounded((NUM_ENVS, AGENTS, size))}, shape=(NUM_ENVS, AGENTS))
            return Composite(agents=group, shape=self.batch_size)

        self.observation_spec = per_agent("observation", 2)
        self.action_spec = per_agent("action", 2)
        self.reward_spec = per_agent("reward", 1)

    def _set_seed(self, seed: int) -> None:
        """The environment draws from torch's global generator."""

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        return self._observe(torch.randn(NUM_ENVS, AGENTS, 2))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self._observe(tensordict[OBSERVATION] + 0.2 * tensordict[ACTION].clamp(-1, 1))
        return out.set(REWARD, -out[OBSERVATION].norm(dim=-1, keepdim=True))

    def _observe(self, places: torch.Tensor) -> TensorDictBase:
        offsets = places - places.mean(-2, keepdim=True)
        agents = TensorDict({"observation": offsets}, [NUM_ENVS, AGENTS])
        return self.full_done_spec.zero().set("agents", agents)


def make_env() -> EnvBase:
    return Rendezvous().append_transform(StepCounter(EPISODE_STEPS))


@torch.no_grad()
def evaluate(actor: ProbabilisticActor) -> float:
    """The mean return of an agent that takes its most likely action."""
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = make_env().rollout(EPISODE_STEPS, actor)
    return episodes["next"][REWARD].sum(1).mean().item()


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add
    add("--advantages", "When advantages are computed", choices=list(HOOKS), default="epoch")
    add("--target-kl", "End a rollout's updates early, past this KL", type=positive)
    add("--stock", "Use TorchRL's own collection and update", action="store_true")
    args = parser.parse_args()
    hide_routine_warnings()
    torch.set_num_threads(1)  # networks this small lose more to threads than they gain
    torch.manual_seed(args.seed)

    # The agents share one policy, on their own observations. The critic sees the whole team's.
    policy = nn.Sequential(MLP(2, 2, num_cells=[32, 32]), AddStateIndependentNormalScale(2))
    parameters = {name: ("agents", name) for name in ("loc", "scale")}
    actor = ProbabilisticActor(
        TensorDictModule(policy, [OBSERVATION], list(parameters.values())),
        in_keys=parameters,
        out_keys=[ACTION],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    values = MultiAgentMLP(2, 1, AGENTS, centralized=True, share_params=False, num_cells=[32, 32])
    critic = TensorDictModule(values, [OBSERVATION], ["state_value"])
    untrained = evaluate(actor)

    trainer = PPOTrainer.from_env(
        make_env(),
        actor=actor,
        critic=critic,
        total_frames=ROLLOUTS * 1024,
        frames_per_batch=1024,
        learning_rate=3e-3,
        gamma=0.9,
        # Normalise each agent's advantages by themselves.
        loss_kwargs={"normalize_advantage_exclude_dims": (-2,), "entropy_bonus": False},
        enable_logging=False,
        progress_bar=sys.stderr.isatty(),
    )
    HOOKS[args.advantages]().register(trainer)
    LogProbCheckHook().register(trainer)
    EpisodeStatsHook().register(trainer)
    if args.target_kl is not None:
        TargetKLHook(args.target_kl).register(trainer)
    if not args.stock:
        FastCollectHook().register(trainer)
        FastUpdateHook().register(trainer)
    print(explain(trainer), flush=True)
    trainer.train()

    print(f"\nEvaluation return: {evaluate(actor):.1f} (untrained: {untrained:.1f})")


if __name__ == "__main__":
    main()
