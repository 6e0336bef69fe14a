"""Read the action space of a run's environment, for the experiments on actions and exploration."""

from typing import NamedTuple

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, OneHot
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.common.rollouts import Key, path_of
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.record import Record

_UNBOUNDED = 1e30  # a spec without bounds has the largest float for them


class Bounds(NamedTuple):
    """The bounds of the continuous action under ``key``, each as ``[features]``."""

    key: Key
    low: Tensor
    high: Tensor

    @property
    def width(self) -> Tensor:
        """The distance between the bounds."""
        return self.high - self.low

    def exclude(self, actions: Tensor) -> Tensor:
        """Mark the rows of ``[rows, features]`` actions that lie outside by more than rounding."""
        slack = 1e-4 * self.width
        return ((actions < self.low - slack) | (actions > self.high + slack)).any(-1)

    def __str__(self) -> str:
        return f"{self.low.min():.3g} to {self.high.max():.3g}"


def bounds_of(record: Record, *, innermost: bool = False) -> list[Bounds]:
    """Return the bounds of each continuous action, or end the experiment if there are none.

    Args:
        record: The run's.
        innermost: Whether to take those of the environment within its transforms, which hold for
            :func:`as_applied`. Otherwise they are the ones that the policy sees.
    """
    found = []
    for key, spec in _action_spec(record, innermost).items(True, True):
        if isinstance(spec, Bounded):
            low, high = spec.low.cpu().double().flatten(), spec.high.cpu().double().flatten()
            if (high - low).max() < _UNBOUNDED:
                found.append(Bounds(path_of(key), low, high))
    applies_if(found)
    return found


def number_of_actions(record: Record) -> int:
    """Return the size of a single discrete action, or else 0."""
    first, *others = _action_spec(record, innermost=False).values(True, True)
    return int(first.n) if type(first) in (Categorical, OneHot) and not others else 0


def as_applied(record: Record, rows: TensorDictBase, key: Key) -> Tensor:
    """Return the actions of ``rows`` after the environment's transforms: ``[rows, features]``."""
    if isinstance(env := record.local_env, TransformedEnv):
        with same_random_state(env.transform), SameState(env.transform):
            rows = env.transform.inv(rows.clone().cpu())
    return rows.get(key).reshape(len(rows), -1).cpu().double()


def _action_spec(record: Record, innermost: bool) -> Composite:
    """That of one environment, which must be in this process."""
    applies_if(record.simulators)
    env = record.local_env
    if not isinstance(env, EnvBase):  # a collector that steps Gymnasium's environments itself
        return record.collector.getattr_env("full_action_spec_unbatched")
    if innermost and isinstance(env, TransformedEnv):
        env = env.base_env
    return env.full_action_spec_unbatched
