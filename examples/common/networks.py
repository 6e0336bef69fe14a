"""The networks that several examples use."""

from torch import nn
from torchrl.modules import MLP


def orthogonal_mlp(inputs: int, outputs: int, last_gain: float = 0.01) -> MLP:
    """Return PPO's usual network. A small ``last_gain`` starts a policy close to uniform."""
    network = MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.Tanh)
    linear_layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer, gain in zip(linear_layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return network
