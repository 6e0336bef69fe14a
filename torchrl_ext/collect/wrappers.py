"""Tell whether a Gymnasium environment and its wrappers can reach the policy."""

from gymnasium import Env
from gymnasium.vector import VectorEnv

from torchrl_ext.common.origins import GYMNASIUM, TORCHRL, is_library_code
from torchrl_ext.host.environments import parts


def runs_only_library_code(env: Env | VectorEnv) -> bool:
    """Whether a step of ``env`` runs none of the user's code in this process.

    Such a step cannot change the policy, so its trace need not be checked again afterwards.
    """
    for layer in parts(env):
        if not is_library_code(layer, GYMNASIUM | TORCHRL):
            return False
        callbacks = (value for value in vars(layer).values() if callable(value))
        if not all(is_library_code(callback, TORCHRL) for callback in callbacks):
            return False
    return True
