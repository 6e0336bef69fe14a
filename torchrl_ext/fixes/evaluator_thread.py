"""Make the trainer wait while an ``EvaluatorHook`` evaluates.

TorchRL's fault: an ``Evaluator`` plays in a thread, and sets the exploration type there. That
setting belongs to the whole process, so a rollout that is collected meanwhile does not explore.
An error in the thread is printed, but does not reach the trainer.
"""

import time
from functools import partial

from torchrl.trainers import EvaluatorHook

from torchrl_ext.host.trainers import awaits_a_result, evaluates_in_a_thread, has_crashed
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "Training waits for each evaluation, whose thread would turn the collector's exploration off."

_POLL_SECONDS = 0.002


def plan(facts: Facts) -> Plan:
    """Wait after each rollout, and as training starts, since ``run_at_start`` begins one then."""
    hooks = _threaded_hooks(facts)
    wait = partial(_wait_for, hooks)
    return workaround(FIX, [Call(wait), Add("post_steps", wait)], needed=bool(hooks))


def wait_for_evaluations(facts: Facts) -> None:
    """Return once no evaluator of the trainer is playing in a thread."""
    _wait_for(_threaded_hooks(facts))


def _threaded_hooks(facts: Facts) -> list[EvaluatorHook]:
    return [hook for hook in facts.hooks_of(EvaluatorHook) if evaluates_in_a_thread(hook.evaluator)]


def _wait_for(hooks: list[EvaluatorHook]) -> None:
    for hook in hooks:
        while awaits_a_result(hook):
            if has_crashed(hook.evaluator):
                raise RuntimeError("the evaluation failed, with the error that is printed above.")
            time.sleep(_POLL_SECONDS)
