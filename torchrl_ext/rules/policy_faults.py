"""Find the modules of a policy that are known to move the likelihood ratio away from 1.

The rule "ratio does not start at 1" looks for them before a run. The ratio check looks for them
once it has measured a wrong ratio. Both take their causes' names and fixes from here.

A ``policy`` may be any object. One that is no torch module has none of these faults.
"""

from typing import NamedTuple, cast

from tensordict import NestedKey
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import nn
from torch.distributions import Beta
from torchrl import modules
from torchrl.data.tensor_specs import Composite, ContinuousBox
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from torchrl_ext.common.networks import BATCH_NORMS, heads, modules_of, modules_of_kind

NORMALISATION = "normalisation inside the policy"


class RatioFault(NamedTuple):
    """One reason for a wrong ratio: what has happened, in Markdown, and what to do about it."""

    meaning: str
    fix: str


RATIO_FAULTS = {
    "missing log-probability": RatioFault(
        "The actor stores no log-probability.",
        "Build the actor with return_log_prob=True, and keep that key.",
    ),
    "gradient in the log-probability": RatioFault(
        "The old log-probability should be a constant, but it requires a gradient.",
        "The old log-probability is a constant. Keep the one that the collector stored, or "
        "compute yours under torch.no_grad().",
    ),
    "overwritten actions": RatioFault(
        "The actor was run again on the batch, and replaced the actions that earned the rewards. "
        "Only the hook can find this.",
        "Something runs the actor on the batch again. Give it batch.copy().",
    ),
    "init_random_frames": RatioFault(
        "The rows have random warm-up actions, which the policy never scored.",
        "Random actions have no log-probability under the policy. Build the collector without "
        "init_random_frames.",
    ),
    "dropout": RatioFault(
        "Dropout makes the network give two answers for the same rows.",
        "Call actor.eval() before training, or remove the dropout.",
    ),
    "randomness in the policy": RatioFault(
        "Some other noise makes the network give two answers for the same rows.",
        "Only the action may be random. Call actor.eval(), or remove the noise from the network.",
    ),
    "BatchNorm": RatioFault(
        "A layer uses the statistics of whichever batch it is given.",
        "Use LayerNorm, or call actor.eval() before training.",
    ),
    NORMALISATION: RatioFault(
        "The policy writes over its input, changes its own state, or mixes rows.",
        "Normalise in the environment, with VecNormV2 or ObservationNorm as a transform, so that "
        "the rollout stores what the policy saw.",
    ),
    "recurrent policy on shuffled rows": RatioFault(
        "A recurrent network runs across rows that do not follow each other.",
        "Keep steps in time order: give the buffer sampler=TrajectorySampler(slice_len=...), and "
        "register a value hook.",
    ),
    "missing primer": RatioFault(
        "The environment does not carry the recurrent state from step to step.",
        "Have the environment carry the recurrent state from step to step: "
        "env.append_transform(module.make_tensordict_primer()), for each LSTMModule or GRUModule.",
    ),
    "recurrent state crosses episodes": RatioFault(
        "The recurrent state is not cleared where an episode starts.",
        "Clear the hidden state wherever 'is_init' is set, in training as well as when acting. "
        "TorchRL's LSTMModule and GRUModule do.",
    ),
    "stale buffer rows": RatioFault(
        "The buffer still holds rows of an earlier rollout. Only the hook can find this.",
        "Build the buffer's storage with max_size=frames_per_batch, or register a value hook, "
        "which empties it.",
    ),
    "changed observations": RatioFault(
        "Something changed the observations after the policy had acted on them. Only the hook can "
        "find this.",
        "Change them in the environment, with a transform, and not in an op.",
    ),
    "safe=True clipping": RatioFault(
        "An actor with `safe=True` clipped the actions after it had scored them.",
        "Build the actor with safe=False, and clip in the environment.",
    ),
    "clipped actions": RatioFault(
        "Something else clipped the actions after they were scored.",
        "Store the action as it was drawn, and clip a copy in the environment.",
    ),
    "saturated TanhNormal": RatioFault(
        "The actions are too near a bound for tanh to be undone.",
        "Keep loc small (tanh_loc=True with upscale=3, and normalised observations), or use "
        "IndependentNormal and clip in the environment.",
    ),
    "exploration noise": RatioFault(
        "An exploration module changes the action after it was scored.",
        "The actor explores by itself. Give the collector the actor alone.",
    ),
    "changed actions": RatioFault(
        "Another module rewrites the action after it was scored.",
        "Store the action as it was drawn. Move any noise, clipping or rescaling into the "
        "environment.",
    ),
    "lag": RatioFault(
        "The collector acts with other weights than the loss has. Only the hook can find this.",
        "Send the collector the weights before training, and after every rollout with "
        "UpdateWeights(collector, 1); or correct for the lag with VTrace.",
    ),
    "unknown": RatioFault(
        "It is none of these. The report says what it could rule out.",
        "Check that the weights, the modes, the observations, the actions and the "
        "log-probabilities are those of the collection.",
    ),
}
"""By the name that a report of the ratio check gives as its ``cause``."""

_EXPLORATION_MODULES = (
    modules.AdditiveGaussianModule,
    modules.EGreedyModule,
    modules.OrnsteinUhlenbeckProcessModule,
)
_BOUNDED_DISTRIBUTIONS = (modules.TanhNormal, modules.TruncatedNormal, Beta)


def _steps(policy: object) -> list[TensorDictModuleBase]:
    """The innermost modules that read and write a TensorDict, in the order in which they run."""
    steps = [
        module
        for module in modules_of(policy)
        if hasattr(module, "out_keys")
        and modules_of_kind(module, TensorDictModuleBase) in ([], [module])
    ]
    return cast("list[TensorDictModuleBase]", steps)


def active_dropout(policy: object) -> list[nn.Module]:
    """Return the modules in training mode that drop out, RNNs and attention layers included."""
    return [module for module in modules_of(policy) if _drops_out(module)]


def _drops_out(module: nn.Module) -> bool:
    is_layer = "Dropout" in type(module).__name__  # they have no public base class
    rate = getattr(module, "p" if is_layer else "dropout", None)
    return module.training and isinstance(rate, float) and rate > 0


def batch_statistics(policy: object) -> list[nn.Module]:
    """Return the layers that normalise with the statistics of whichever batch they are given."""
    norms = modules_of_kind(policy, *BATCH_NORMS, modules.BatchRenorm1d)
    return [norm for norm in norms if norm.training or norm.running_mean is None]


def running_normalisers(policy: object) -> list[nn.Module]:
    """Return the normalising transforms that update their statistics on every call."""
    return [norm for norm in modules_of_kind(policy, VecNorm, VecNormV2) if not norm.frozen]


def rewritten_inputs(policy: TensorDictModuleBase) -> list[NestedKey]:
    """Return the keys that ``policy`` reads and then writes over."""
    written = {key for step in _steps(policy) for key in step.out_keys}
    return [key for key in policy.in_keys if key in written]


def action_rewriters(policy: object, action_keys: list[NestedKey]) -> list[nn.Module]:
    """Return the modules that write one of ``action_keys`` after the last distribution."""
    steps = _steps(policy)
    scoring = [index for index, step in enumerate(steps) if hasattr(step, "get_dist")]
    after_scoring = steps[max(scoring, default=len(steps)) + 1 :]
    return [step for step in after_scoring if set(step.out_keys) & set(action_keys)]


def exploration_noises(rewriters: list[nn.Module]) -> list[nn.Module]:
    """Return those of the :func:`action_rewriters` that are TorchRL's exploration modules."""
    return [module for module in rewriters if isinstance(module, _EXPLORATION_MODULES)]


def safe_bounds(head: ProbabilisticTensorDictModule) -> dict[NestedKey, ContinuousBox]:
    """Return the range to which ``head`` clips each action. It has none unless ``safe=True``."""
    if not getattr(head, "safe", False):
        return {}
    specs = cast(Composite, head.spec)
    return {
        key: spec.space
        for key, spec in specs.items(include_nested=True, leaves_only=True)
        if isinstance(getattr(spec, "space", None), ContinuousBox)
    }


def clipping_heads(policy: object) -> list[ProbabilisticTensorDictModule]:
    """Return the heads that clip to a range which their distribution does not keep to by itself."""
    return [
        head
        for head in heads(policy)
        if safe_bounds(head) and head.distribution_class not in _BOUNDED_DISTRIBUTIONS
    ]


def unprimed_states(policy: object, env: EnvBase | None) -> list[NestedKey]:
    """Return the keys of the recurrent states that ``env`` does not carry to the next step."""
    if env is None:
        return []
    carried = {"is_init", *env.observation_keys, *env.state_keys}
    rnns = modules_of_kind(policy, modules.GRUModule, modules.LSTMModule)
    # The first key is the input, and the others are the states and "is_init".
    return [key for rnn in rnns for key in rnn.in_keys[1:] if key not in carried]
