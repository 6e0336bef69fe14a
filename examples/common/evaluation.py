"""Play a policy without exploration, and keep the one that does best."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.collectors import Evaluator
from torchrl.envs import EnvBase

from common.environments import SEEDS_PER_RUN
from common.flags import Args

VALIDATION_SEED, VALIDATION_EPISODES, EVALUATION_SEED, EVALUATION_EPISODES = 9_000, 5, 9_500, 20


def evaluate(policy: nn.Module, env: EnvBase, seed: int) -> Tensor:
    """The return of an episode in each environment, with the best or most likely actions."""
    episodes = env.batch_size.numel()
    evaluator = Evaluator(env.to("cpu"), policy, num_trajectories=episodes, max_steps=27_000)
    returns = evaluator.evaluate_episodes(seed=seed)["episode_reward"]
    env.close()
    return returns


def summary(returns: Tensor) -> str:
    return f"{returns.mean():.1f} ± {returns.std(correction=0):.1f} ({len(returns)} episodes)"


def saved_return(checkpoint: Path) -> float:
    return Checkpoint.manifest(checkpoint)["metadata"]["return"]


class Best:
    """Keeps on disk the ``parts`` that do best on validation episodes. One is the ``policy``."""

    def __init__(self, args: Args, make_envs: Callable[[int], EnvBase], **parts: object) -> None:
        self.make_envs, self.policy = make_envs, parts["policy"]
        self.seed, self.checkpoint = args.seed * SEEDS_PER_RUN, Checkpoint(**parts)
        folder = args.run_dir / "best"
        self.rotation = CheckpointRotation(folder, keep_last=1, keep_best=("return", "max"))
        self.newest = None  # where the network that was validated last is saved

    def play(self, episodes: int, seed: int) -> Tensor:
        return evaluate(self.policy, self.make_envs(episodes), self.seed + seed)

    def validate(self, frames: int) -> None:
        score = self.play(VALIDATION_EPISODES, VALIDATION_SEED).mean().item()
        # A run that was killed and resumed passes the same step twice, and the better one stays.
        best = self.rotation.best()
        if best and best.name == f"checkpoint-{frames:012d}" and saved_return(best) > score:
            self.newest = None
        else:
            self.newest = self.rotation.save(
                self.checkpoint, step=frames, metadata={"return": score}
            )

    def evaluate(self) -> Tensor:
        return self.play(EVALUATION_EPISODES, EVALUATION_SEED)

    def report(self, returns: Tensor | None = None) -> float:
        """``returns`` are the newest network's, which need not play again if it is the best."""
        print(f"The best network on validation is {(path := self.rotation.best())}")
        if returns is None or path != self.newest:
            self.checkpoint.load(path, map_location="cpu")
            returns = self.evaluate()
        print(f"Evaluation return: {summary(returns)}")
        return returns.mean().item()
