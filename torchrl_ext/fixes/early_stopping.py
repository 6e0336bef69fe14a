"""Skip ``EarlyStopping`` until its metric exists.

TorchRL's fault: it raises on a metric that has not been logged yet, even before its ``wait_for``.
The return of an episode or of an evaluation is first logged some rollouts into a run, and again so
after a resume.
"""

from functools import partial

from tensordict import TensorDictBase
from torchrl.trainers import EarlyStopping, Trainer

from torchrl_ext.host.trainers import logged_names
from torchrl_ext.loop.edits import Edit, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "EarlyStopping waits for the first value of its metric, where it would raise."

_LOGGED_LATE = ("episode/", "evaluation/")


def plan(facts: Facts) -> Plan:
    """Wrap each ``EarlyStopping`` that monitors episodes or evaluations."""
    edits: list[Edit] = []
    for op in facts.of_type(EarlyStopping, "post_steps_log"):
        if str(op.function.monitor).startswith(_LOGGED_LATE):
            edits += in_place_of(op, partial(_run_once_logged, facts.trainer, op.function))
    return workaround(FIX, edits, needed=bool(edits))


def _run_once_logged(
    trainer: Trainer, stopping: EarlyStopping, rollout: TensorDictBase | None
) -> None:
    # Wait for any metric of the same group, so that a misspelt name is still an error.
    group = stopping.monitor.partition("/")[0]
    if any(name.startswith(f"{group}/") for name in logged_names(trainer)):
        stopping(rollout)
