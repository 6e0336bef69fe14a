"""Feed a record from what a loop does with its loss and its optimizers.

A watcher is called, through torch's global hooks, for every module and optimizer in the process.
:class:`Watcher` serves a trainer, whose ops announce each minibatch (see ``trainers.py``).
:class:`UserLoopWatcher` also finds the calls of the loss by itself.
"""

import inspect
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.envs import EnvBase
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.observers import Observer
from torchrl_ext.loop_check.calls import CallFinder, LossCall, callers, rows_of
from torchrl_ext.loop_check.gradients import terms_of
from torchrl_ext.loop_check.record import Loss, Record
from torchrl_ext.loop_check.settings import UPDATES
from torchrl_ext.rules.parts import groups_of

_ENV_ROLLOUT = inspect.unwrap(EnvBase.rollout).__code__


class Watcher(Observer):
    """Passes a loop's events on to ``record``, and can neither change the loop nor end it.

    Attributes:
        gap: An error that kept an event from being recorded.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.gap: Exception | None = None
        self._thread = threading.get_ident()
        self._is_paused = False
        self._is_traced = False
        # Calls of the loss that have been noticed, and not yet recorded.
        self._waiting = deque[LossCall](maxlen=UPDATES + 1)
        self._latest_call: LossCall | None = None
        # The parts of the loss, and the optimizers, that have had their turn in this update.
        self._in_update: set[object] = set()
        # A stack, since a subclass's step may call its parent's.
        self._stepping: list[Optimizer] = []

    def start(self) -> ExitStack:
        """Watch until the result is closed."""
        hooks = super().start()
        hooks.callback(self.stop)
        return hooks

    def stop(self) -> None:
        """Pass nothing on from now on. Unlike removing the hooks, this is safe within a hook."""
        self._is_paused = True
        self._latest_call = None
        self.record.gradient_log.close()

    @property
    def is_listening(self) -> bool:
        """Whether an event that happens now is one to record."""
        if torch.compiler.is_compiling():
            return False
        return not self._is_paused and self.is_in_its_thread

    @property
    def is_in_its_thread(self) -> bool:
        """Whether this is the loop's own thread. A collector's thread calls the same hooks."""
        return threading.get_ident() == self._thread

    def tell(self, see: Callable[..., None], *arguments: object) -> None:
        """Call one of the record's methods, after recording any calls that are waiting."""
        if not self.is_listening:
            return
        self._is_paused = True  # keeps the check's own calls of modules out of the record
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                while self._waiting:
                    self._record_call(self._waiting.popleft())
                see(*arguments)
            except Exception as error:  # rows of a kind that cannot be read
                self.gap = error
            finally:
                self._is_paused = False

    def flush(self) -> None:
        """Record the calls that are waiting."""
        self.tell(lambda: None)

    def see_update(self, loss: Loss, minibatch: object, is_traced: bool) -> None:
        """Record a call of the loss that the loop announces before it makes it.

        ``is_traced`` says that the fast path makes the update, and with it the backward pass.
        """
        self._is_traced |= is_traced
        self._follow_gradients()
        self.tell(self._record_call, LossCall(loss, loss, rows_of(minibatch)))

    # Torch's hooks

    def before_module(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if not self.is_listening:
            return
        if isinstance(module, ValueEstimatorBase) and module is not self.record.loss_estimator:
            self.tell(self.record.see_estimate, module, next(iter(args), None))
        elif not torch.is_grad_enabled():
            self._look_for_evaluation(module, args)
        elif self._stepping:  # as in L-BFGS's step, which clears and adds gradients as it likes
            self.record.gradient_log.close()
        else:
            self._look_for_loss(module, args)

    def after_module(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        """The gradient that arrives at a term of the loss is the factor that the loop gives it."""
        if module is self.record.loss and self.is_listening and not self._is_traced:
            for name, term in terms_of(output).items():
                if not term.is_leaf:  # on a parameter, the hook would stay for good
                    term.register_hook(partial(self._see_coefficient, name))

    def before_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if self.is_listening and self._trains_the_loss([optimizer]):
            self._stepping.append(optimizer)
            if len(self._stepping) == 1:
                self.tell(self._record_step, optimizer)

    def after_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if self.is_listening and optimizer in self._stepping:
            self._stepping.pop()
            if not self._stepping:
                self._end_step()

    # What they lead to

    def _look_for_loss(self, module: nn.Module, args: tuple[object, ...]) -> None:
        """A module is called with gradients. On a trainer, that has been announced."""

    def _look_for_evaluation(self, module: nn.Module, args: tuple[object, ...]) -> None:
        """A collector has a loop of its own, so a policy under ``env.rollout`` is being tried."""
        if self.record.updates and isinstance(next(iter(args), None), TensorDictBase):
            for frame in callers():
                if frame.f_code is _ENV_ROLLOUT and frame.f_locals["policy"] is module:
                    self.tell(self.record.take_notes, "evaluation", frame.f_locals["self"], module)

    def _trains_the_loss(self, optimizers: Sequence[Optimizer]) -> bool:
        return not self.record.param_names.keys().isdisjoint(groups_of(optimizers))

    def _follow_gradients(self) -> None:
        """Hook into the gradients during the first updates, unless that would end a trace."""
        if self._is_traced or self.record.updates >= UPDATES:
            self.record.gradient_log.close()
        else:
            self.record.gradient_log.follow(self.record.trainable)

    def _see_coefficient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            self.record.coefficients[name] = float(gradient.mean())

    def _record_call(self, call: LossCall) -> None:
        if self._begins_update(call):
            self._in_update.clear()
            self.record.see_update(call.minibatch)
        self._in_update.add(call.part)
        self._latest_call = call
        if call.loss is not None:
            self.record.losses.setdefault(call.part, call.loss)

    def _begins_update(self, call: LossCall) -> bool:
        """An update begins with the first call, and with each part that is called once more."""
        if call.part not in self._in_update:
            return not self._in_update
        # But a loop may call the whole loss on one minibatch once for each optimizer.
        is_for_another_optimizer = not self._in_update.issuperset(self._stepping[:1])
        return not (is_for_another_optimizer and call.has_the_minibatch_of(self._latest_call))

    def _record_step(self, optimizer: Optimizer) -> None:
        if self._in_update:
            self._in_update.add(optimizer)
        self.record.see_gradients(optimizer)

    def _end_step(self) -> None:
        self.tell(self.record.step_log.after)


class UserLoopWatcher(Watcher):
    """Watches a hand-written loop, which announces nothing.

    Args:
        record: Where the events go.
        loss: The module or the function, as the loop calls it.
        on_step: Called after each step of an optimizer of the loss.
    """

    def __init__(self, record: Record, loss: object, on_step: Callable[[], None]) -> None:
        super().__init__(record)
        self._finder = CallFinder(loss)
        self._on_step = on_step
        self._is_in_fast_update = False

    def before_fast_update(
        self, loss: Loss, minibatch: TensorDictBase, optimizers: Sequence[Optimizer]
    ) -> None:
        if self._trains_the_loss(optimizers):
            self._is_in_fast_update = True  # which may call the loss twice, or not at all
            self.see_update(loss, minibatch, is_traced=True)

    def _look_for_loss(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if not self._is_in_fast_update and (call := self._finder.find(module, args)):
            # It is recorded later. Now the loss may have swapped other weights into its networks.
            self._waiting.append(call)
            self._follow_gradients()

    def _record_step(self, optimizer: Optimizer) -> None:
        if not self.record.losses:  # its calls cannot be seen, so its steps are counted
            self._record_call(LossCall(optimizer, None, None))
            self._follow_gradients()
        for part in self._finder.see_step():  # such as an agent's update(batch), which is no loss
            self.record.losses.pop(part, None)
            self._in_update.clear()
        super()._record_step(optimizer)

    def _end_step(self) -> None:
        self._is_in_fast_update = False
        super()._end_step()
        self._on_step()
