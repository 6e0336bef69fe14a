"""Follow each backward pass into ``.grad``, and from there into an optimizer's steps.

A missing or misplaced ``zero_grad`` then shows as a pass that is in several steps, or in none.
``zero_grad`` itself has no hook: it shows as an empty ``.grad`` when the next pass arrives.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook


class GradientLog:
    """Numbers the backward passes, and notes which of them each step was made on.

    Attributes:
        passes: For each backward pass, the parameters to which it gave a gradient.
        steps: For each optimizer step, the passes that were in each parameter's gradient.
    """

    def __init__(self) -> None:
        self.passes: list[set[Tensor]] = []
        self.steps: list[dict[Tensor, frozenset[int]]] = []
        self._in_grad: dict[Tensor, frozenset[int]] = {}
        self._hooks = ExitStack()
        self._has_begun = False

    def follow(self, params: list[Tensor]) -> None:
        """Hook into the gradients of trainable ``params``. Only the first call does anything."""
        if self._has_begun:
            return
        self._has_begun = True
        self._hooks.callback(register_multi_grad_hook(params, self._begin_pass, mode="any").remove)
        for param in params:
            self._hooks.enter_context(param.register_hook(partial(self._before_adding, param)))
            self._hooks.enter_context(param.register_post_accumulate_grad_hook(self._after_adding))

    def close(self) -> None:
        """Take the hooks out for good. Later steps are made on no known pass."""
        self._has_begun = True
        self._hooks.close()
        self._in_grad.clear()

    def see_step(self, params: Iterable[Tensor]) -> None:
        """Note a step on the gradients of ``params``, none of which is zero."""
        self.steps.append({param: self._in_grad.get(param, frozenset()) for param in params})

    def stepped_along_with(self, params: set[Tensor]) -> set[Tensor]:
        """Return the parameters that were stepped on a pass which reached all of ``params``."""
        numbers = {number for number, reached in enumerate(self.passes) if params <= reached}
        return {param for step in self.steps for param, used in step.items() if used & numbers}

    def _begin_pass(self, gradient: Tensor) -> None:
        self.passes.append(set())

    def _before_adding(self, param: Tensor, gradient: Tensor) -> None:
        if not has_gradient(param):
            self._in_grad[param] = frozenset()

    def _after_adding(self, param: Tensor) -> None:
        if has_gradient(param):
            self.passes[-1].add(param)
            self._in_grad[param] = self._in_grad.get(param, frozenset()) | {len(self.passes) - 1}


def has_gradient(param: Tensor) -> bool:
    """Whether ``param.grad`` is there, and not zero throughout."""
    return param.grad is not None and bool(param.grad.to_dense().any())
