"""Run Adam and AdamW as one fused kernel."""

from __future__ import annotations

from typing import Any

import torch

from torchrl_ext import _host

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def fuse(optimizer: Any) -> None:
    """Turn ``fused`` on, unless the user has chosen an implementation."""
    if type(optimizer) not in _ADAMS:
        return
    for group in optimizer.param_groups:
        weights = group["params"]
        fits = all(w.is_floating_point() and w.is_contiguous() for w in weights)
        chosen = (group["fused"], group["foreach"]) != (None, None) or group["differentiable"]
        if fits and not chosen and all(w.is_cpu or w.is_cuda for w in weights):
            group["fused"] = True
            for weight in weights:
                if "step" in (state := optimizer.state.get(weight, {})):
                    state["step"] = state["step"].to(weight.device, torch.float32)


def step(optimizer: Any) -> None:
    """``optimizer.step()``, most of whose time on a small network is spent around the kernel."""
    groups = optimizer.param_groups
    if type(optimizer) in _ADAMS and len(groups) == 1 and not _host.is_observed(optimizer):
        group, known = groups[0], optimizer.state
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [known.get(weight) for weight in weights]
        alike = len({(weight.device, weight.dtype) for weight in weights}) == 1
        if (
            group["fused"]
            and alike
            and all(states)
            and not (group["amsgrad"] or group["capturable"])
        ):
            _host.fused_adam(weights, states, group)
            return
    optimizer.step()
