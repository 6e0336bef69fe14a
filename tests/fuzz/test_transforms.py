"""TorchRL's transforms, in the stock collector and in the fast one."""

import inspect
import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Unbounded
from torchrl.envs import GymWrapper, transforms

from tests.fuzz.programs import SEED, assert_same_bits
from torchrl_ext import VectorCollector
from torchrl_ext.trace.tape import Tape

pytestmark = pytest.mark.slow

STEPS = 24
X, FRAME = ["x"], ["frame"]


class World(gym.Env):
    observation_space = spaces.Dict(
        x=spaces.Box(-9, 9, (3,)),
        y=spaces.Box(-9, 9, (3,)),
        wide=spaces.Box(-9, 9, (3,), np.float64),
        frame=spaces.Box(0, 1, (3, 4, 4)),
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
    )
    action_space = spaces.Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        reward = self.np_random.normal() + action.sum()
        ends = self.np_random.random() < 0.05, self.age == 9
        return self.observation_space.sample(), reward, *ends, {}


def given(*args, **kwargs):
    return lambda kind: kind(*args, **kwargs)


BUILDERS = {
    "ActionScaling": given(),
    "BinarizeReward": given(),
    "CatFrames": given(3, -1, X),
    "CatTensors": given(["x", "y"], "both", del_keys=False),
    "ClipTransform": given(X, low=-1, high=1),
    "Compose": lambda kind: kind(transforms.RewardSum(), transforms.StepCounter(5)),
    "DeviceCastTransform": given("cpu"),
    "DoneTransform": given(),
    "DoubleToFloat": given(["wide"]),
    "DTypeCastTransform": given(torch.float64, torch.float16, ["wide"]),
    "ExcludeTransform": given("wide"),
    "ExpandAs": given("x", "frame"),
    "FiniteTensorDictCheck": given(),
    "FlattenAction": given(-1, -1),
    "FlattenObservation": given(-3, -1, FRAME),
    "FrameSkipTransform": given(2),
    "GrayScale": given(FRAME),
    "gSDENoise": given(3, 2),
    "Hash": given(X, ["hash"], hash_fn=lambda x: x.sum(-1, True)),
    "InitTracker": given(),
    "LastAction": given(),
    "LineariseRewards": given(["reward"]),
    "ModuleTransform": lambda kind: kind(module=TensorDictModule(nn.Linear(3, 3), X, X)),
    "NextObservationDelta": given(X),
    "NoopResetEnv": given(2),
    "ObservationNorm": given(0.5, 2.0, X),
    "PermuteTransform": given([-1, -3, -2], FRAME),
    "RandomTruncationTransform": lambda kind: transforms.Compose(
        transforms.StepCounter(), kind(2, 6)
    ),
    "RemoveEmptySpecs": given(),
    "RenameTransform": given(["wide"], ["renamed"]),
    "RewardClipping": given(-0.5, 0.5),
    "RewardScaling": given(0.5, 2.0),
    "RewardSum": given(),
    "RNDTransform": lambda kind: kind(nn.Linear(3, 2), nn.Linear(3, 2), in_keys=X),
    "SelectTransform": given("x"),
    "SignTransform": given(["reward"]),
    "SqueezeTransform": lambda kind: transforms.Compose(
        transforms.GrayScale(FRAME), kind(-3, in_keys=FRAME)
    ),
    "Stack": given(["x", "y"], "both", del_keys=False),
    "StepCounter": given(4),
    "TargetReturn": given(5.0),
    "TensorDictPrimer": given(noise=Unbounded(2), random=True),
    "TerminateTransform": given(lambda data: data["x"][..., :1] > 6),
    "TimeMaxPool": given(X, T=3),
    "ToTensorImage": given(in_keys=["image"]),
    "TrajCounter": given(),
    "UnaryTransform": given(X, X, fn=torch.tanh),
    "UnsqueezeTransform": given(-1, in_keys=FRAME),
    "VecNorm": given(X),
    "VecNormV2": given(["x", "reward"]),
    "ConditionalSkip": given(lambda data: data["x"][0] > 6),
    "PolicyVersion": given("int"),
    "BatchSizeTransform": given(reshape_fn=lambda data: data),
}
# These run as TorchRL's own code. All others have to be replayed.
EAGER = """
    ConditionalSkip DeviceCastTransform FrameSkipTransform NextObservationDelta PolicyVersion
    RNDTransform TrajCounter VecNorm
"""
LEFT_OUT = {
    "base classes": "ObservationTransform Transform",
    "need another package, a model or a GPU": """
        CenterCrop Crop DecodeVideoTransform PinMemoryTransform R3MTransform RayTransform Resize
        Tokenizer VC1Transform VIPRewardTransform VIPTransform
    """,
    "for replay buffers": """
        BurnInTransform MultiStepTransform NextStateReconstructor PolicyAgeFilter
        RandomCropTensorDict Reward2GoTransform
    """,
    "need another kind of action or environment": """
        ActionChunkTransform ActionDiscretizer ActionMask ActionTokenizerTransform
        AutoResetTransform ClosedLoopMultiAction ConditionalPolicySwitch DiscreteActionProjection
        EndOfLifeTransform MacroPrimitiveTransform MeanActionSelector MultiAction SuccessReward
        VecGymEnvTransform
    """,
    "reads the clock": "Timer",
}


def rollout(kind, name):
    torch.default_generator.manual_seed(SEED)
    env = GymWrapper(World()).append_transform(BUILDERS[name](getattr(transforms, name)))
    env.set_seed(SEED)
    policy = TensorDictModule(lambda x: x.flatten()[-2:].tanh(), X, ["action"])
    collector = kind(env, policy, frames_per_batch=STEPS, auto_register_policy_transforms=False)
    return dict(collector.next().items(True, True)) | {"next draw": torch.rand(1)}


@pytest.mark.parametrize("name", BUILDERS)
def test_a_transform_gives_the_stock_rollout(name, monkeypatch):
    replayed, replay = set(), Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: replayed.add(args[0]) or replay(*args))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_bits(rollout(VectorCollector, name), rollout(Collector, name))
    said = " ".join(str(warning.message) for warning in caught)
    assert not re.search("disagreed|cannot be repeated|LLVM fails", said)
    if name not in EAGER.split():
        # The policy, the transform, and the move from one step to the next.
        assert "eagerly" not in said and len(replayed) >= 3


def test_no_transform_is_forgotten():
    classes = inspect.getmembers(transforms, inspect.isclass)
    names = {name for name, kind in classes if issubclass(kind, transforms.Transform)}
    assert names <= {*BUILDERS, *" ".join(LEFT_OUT.values()).split()}
