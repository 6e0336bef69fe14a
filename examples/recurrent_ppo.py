"""Train PPO with a GRU on CartPole without its velocities, a task that needs memory."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from common.environments import batched
from common.evaluation import Best
from common.flags import Args, RunParser, positive
from common.folders import predates
from common.training import log_settings, run, start
from gymnasium import spaces, wrappers
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.envs import EnvBase, GymWrapper, InitTracker, SerialEnv
from torchrl.modules import MLP, GRUModule
from torchrl.trainers import LRSchedulerHook
from torchrl.trainers.algorithms import PPOTrainer

import torchrl_ext as ext

STAGES = ["rollout", "epoch", "in-loss"]
NUM_ENVS = 8
FRAMES_PER_BATCH = 1024
EPOCHS = 10
HIDDEN_SIZE = 64
SLICE_LEN = 16  # gradients reach back this many steps; the stored state carries older memory


def make_gym() -> gym.Env:
    """Show only the cart's place and the pole's angle, scaled to about unit size."""
    scale = np.float32([1, 20])
    space = spaces.Box(-np.inf, np.inf, (2,))
    env = gym.make("CartPole-v1")
    return wrappers.TransformObservation(env, lambda state: state[::2] * scale, space)


def make_networks(args: Args) -> tuple[TensorDictSequential, TensorDictSequential]:
    # The actor and the critic share the GRU, so the state that the rollout stores serves both.
    if args.feed_forward:
        trunk = MLP(2, HIDDEN_SIZE, num_cells=[HIDDEN_SIZE], activate_last_layer=True)
        trunk = TensorDictModule(trunk, ["observation"], ["features"])
    else:
        trunk = GRUModule(2, HIDDEN_SIZE, in_key="observation", out_key="features")
    head = partial(MLP, HIDDEN_SIZE, num_cells=[64], activation_class=nn.Tanh)
    actor = ProbabilisticTensorDictSequential(
        trunk,
        TensorDictModule(head(2), ["features"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )
    critic = TensorDictSequential(trunk, TensorDictModule(head(1), ["features"], ["state_value"]))
    return actor.to(args.device), critic.to(args.device)


def with_memory(env: EnvBase, actor: TensorDictSequential) -> EnvBase:
    """Have the environment carry the GRU's state, and reset it with each episode."""
    env = env.append_transform(InitTracker())
    if isinstance(actor[0], GRUModule):
        env = env.append_transform(actor[0].make_tensordict_primer())
    return env


def main() -> None:
    parser = RunParser(__doc__, total_frames=100_000, validate_every=20_000, lr=2e-3, gamma=0.98)
    add = parser.add
    add("--advantages", "When advantages are computed", choices=STAGES, default="epoch")
    add("--feed-forward", "Leave the memory out, to compare", action="store_true")
    add("--target-kl", "End a rollout's updates early, past this KL", type=positive)
    args = parser.parse_args()
    kind = "feed-forward" if args.feed_forward else "GRU"
    horizon = f"a slice of {SLICE_LEN} steps" if args.advantages == "in-loss" else "the rollout"
    start(args, f"{kind}_{args.advantages}", make_gym, notes={"GAE's horizon": horizon})

    actor, critic = make_networks(args)
    env = SerialEnv(NUM_ENVS, lambda: GymWrapper(make_gym(), categorical_action_encoding=True))
    env = with_memory(env, actor)
    env.set_seed(args.seed)

    rollouts = math.ceil(args.total_frames / FRAMES_PER_BATCH)
    trainer = PPOTrainer.from_env(
        env,
        actor=actor,
        critic=critic,
        total_frames=rollouts * FRAMES_PER_BATCH,
        frames_per_batch=FRAMES_PER_BATCH,
        minibatch_size=256,
        sub_traj_len=SLICE_LEN,
        num_epochs=EPOCHS,
        learning_rate=args.lr,
        gamma=args.gamma,
        lmbda=0.9,
        # A small weight, so that the critic's errors do not drown the actor in the shared GRU.
        loss_kwargs={"loss_critic_type": "l2", "critic_coeff": 0.01, "entropy_bonus": False},
        collector_kwargs={"policy_device": args.device, "env_device": "cpu"},
        **log_settings(args),
    )
    decay = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda done: 1 - done / rollouts)
    LRSchedulerHook(decay).register(trainer)

    # Each hook samples slices with a TrajectorySampler: in time order, each step once an epoch.
    value_hooks = {
        # All three normalise in each minibatch. A run from before --lr existed goes on as it began.
        "rollout": ext.RolloutValueHook(normalize_once=predates(args.run_dir, "lr")),
        "epoch": ext.EpochValueHook(),
        "in-loss": ext.InLossValueHook(),
    }
    value_hooks[args.advantages].register(trainer)
    ext.LogProbCheckHook().register(trainer)
    if args.target_kl is not None:
        ext.TargetKLHook(args.target_kl).register(trainer)
    if not args.stock:
        ext.FastCollectHook().register(trainer)
        ext.FastUpdateHook().register(trainer)

    best = Best(args, lambda count: with_memory(batched(make_gym, count), actor), policy=actor)
    run(trainer, args, best)


if __name__ == "__main__":
    main()
