"""Play a policy without exploration, and keep the network that does best.

Validation picks the best network during training. Evaluation then scores it on other episodes, so
that the luck that got it picked does not count in its score.
"""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn
from torchrl.checkpoint import Checkpoint, CheckpointRotation
from torchrl.collectors import Evaluator
from torchrl.envs import EnvBase

from common.environments import SEEDS_PER_RUN
from common.flags import Args

VALIDATION_EPISODES = 5
EVALUATION_EPISODES = 20
# Offsets within the run's own block of seeds, far above those of its training environments.
VALIDATION_SEED = 9_000
EVALUATION_SEED = 9_500
MAX_EPISODE_STEPS = 27_000  # Atari's usual limit of 30 minutes


def evaluate(policy: nn.Module, env: EnvBase, seed: int) -> Tensor:
    """Play an episode in each environment with the best or most likely actions, and close ``env``.

    Returns:
        The episodes' returns, of shape ``[environments]``.
    """
    episodes = env.batch_size.numel()
    evaluator = Evaluator(
        env.to("cpu"), policy, num_trajectories=episodes, max_steps=MAX_EPISODE_STEPS
    )
    returns = evaluator.evaluate_episodes(seed=seed)["episode_reward"]
    env.close()
    return returns


def summary(returns: Tensor) -> str:
    return f"{returns.mean():.1f} ± {returns.std(correction=0):.1f} ({len(returns)} episodes)"


def saved_return(checkpoint: Path) -> float:
    return Checkpoint.manifest(checkpoint)["metadata"]["return"]


class Best:
    """Keep the network that does best on validation, and the newest one, in the run's ``best``.

    Args:
        args: The flags, with the run's folder and seed.
        make_envs: Builds a batch of that many environments to play in.
        **parts: What to save: the ``policy``, and whatever it needs, such as its normaliser.
    """

    def __init__(self, args: Args, make_envs: Callable[[int], EnvBase], **parts: object) -> None:
        self.make_envs = make_envs
        self.policy = parts["policy"]
        self.first_seed = args.seed * SEEDS_PER_RUN
        self.checkpoint = Checkpoint(**parts)
        folder = args.run_dir / "best"
        self.rotation = CheckpointRotation(folder, keep_last=1, keep_best=("return", "max"))
        self.newest: Path | None = None  # where the network that was validated last is saved

    def play(self, episodes: int, seed: int) -> Tensor:
        return evaluate(self.policy, self.make_envs(episodes), self.first_seed + seed)

    def validate(self, frames: int) -> None:
        """Score the current network, and save it as that of ``frames`` transitions."""
        score = self.play(VALIDATION_EPISODES, VALIDATION_SEED).mean().item()
        # A run that was killed and resumed passes the same step twice, and the better one stays.
        best = self.rotation.best()
        if best and best.name == f"checkpoint-{frames:012d}" and saved_return(best) > score:
            self.newest = None
            return
        self.newest = self.rotation.save(self.checkpoint, step=frames, metadata={"return": score})

    def evaluate(self) -> Tensor:
        """Return the current network's returns on the evaluation episodes."""
        return self.play(EVALUATION_EPISODES, EVALUATION_SEED)

    def report(self, returns: Tensor | None = None) -> float:
        """Load the best network, and print and return its mean evaluation return.

        Args:
            returns: Those of the newest network, which need not play again if it is the best.
        """
        path = self.rotation.best()
        print(f"The best network on validation is {path}")
        if returns is None or path != self.newest:
            self.checkpoint.load(path, map_location="cpu")
            returns = self.evaluate()
        print(f"Evaluation return: {summary(returns)}")
        return returns.mean().item()
