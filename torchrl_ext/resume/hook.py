"""The hook that saves a run, and goes on from its latest save.

TorchRL's ``Checkpoint`` and ``CheckpointRotation`` do the saving. The hook adds a component with
the run's settings (``settings``) and its episodes under way (``episodes``), and looks after the
folder (``folder``) and the logs (``logs``). It loads before the other hooks plan, and restores the
episodes as the last edit.

A save has these parts of this package, whose names and entries cannot change:

- ``torchrl_ext_resume``, of format 3: ``settings``, and ``episodes``, a pickle for each process.
- ``trainer_module.<name>``, of format 1: the ``state_dict`` of each hook that has state.
- The two components of :mod:`~torchrl_ext.fixes.checkpoint_guard`.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TypedDict

from tensordict.nn import TensorDictModuleBase
from torch.optim import Optimizer
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointRotation,
    StateDictCheckpointAdapter,
)
from torchrl.collectors import BaseCollector

from torchrl_ext.attach.hook import Hook
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.common.interceptors import Interceptors
from torchrl_ext.common.numbers import check_format, whole_number
from torchrl_ext.fixes import checkpoint_guard, epsilon_on_resume, save_points
from torchrl_ext.fixes.evaluator_thread import wait_for_evaluations
from torchrl_ext.fixes.unsaved_state import FORMAT_VERSION, start_new_episodes
from torchrl_ext.host.trainers import update_progress_bar
from torchrl_ext.loop.checkpoints import check_settings
from torchrl_ext.loop.edits import Call, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import ResumePlan
from torchrl_ext.resume import episodes
from torchrl_ext.resume.folder import exclusive, latest_whole_save, saves_in
from torchrl_ext.resume.logs import drop_steps_after
from torchrl_ext.resume.settings import settings_of

COMPONENT = "torchrl_ext_resume"
_ON_PURPOSE = "call trainer.load_from_file(folder, strict='warn') before train()"


class _Saved(TypedDict, total=False):
    """The hook's part of a save. It is empty if the run had no such hook."""

    format_version: int
    settings: dict[str, str]
    episodes: list[bytes]


class ResumeHook(Hook):
    """Save the run every so many transitions, and have ``train()`` go on from the latest save.

    The episodes that were under way go on too: each is replayed from its last reset, and compared
    with the saved observation. On a CPU, a seeded run then ends with the parameters, the buffer
    and the returns of the unbroken run, bit for bit. Under :class:`FastUpdateHook`, rounding may
    differ.

    SIGTERM and Ctrl-C end the rollout, save, and have ``train()`` return. Worker processes ignore
    Ctrl-C so that they can be saved; send SIGTERM to the main process alone. A SIGKILL, even
    during a save, costs only the time since the last one. A finished run does nothing, unless you
    raise ``total_frames``.

    .. warning:: Loading unpickles, so resume only from a folder that you trust.

    **The folder.** ``train()`` raises if another live run has it. A damaged save is renamed
    ``damaged-...`` with a warning, and the run goes on from the one before; if all are damaged,
    ``train()`` raises. Nothing is saved while the replay buffer is empty, or once a reward, an
    observation or a parameter is not finite (the Ray learner's parameters are not checked). Steps
    that a killed run logged after its last save are dropped from TensorBoard's and
    ``CSVLogger``'s scalars. The hook can take over the folder of a ``CheckpointRotation``.

    **Settings.** ``train()`` raises, and loads nothing, if the saved run had another seed, task,
    hooks with state, shapes of networks, optimizer rates, or numbers that TorchRL's and
    Gymnasium's parts were built with. It cannot see into your own code. To change one on purpose,
    call ``trainer.load_from_file(folder, strict="warn")`` before ``train()``, and set a new
    learning rate or register a new throttle after that call. The checks and the fast path leave no
    trace in a save, and may come and go.

    **New episodes** start in all environments, with one warning, if

    - collection is asynchronous, or the collector has ``trajs_per_batch``;
    - there is no Gymnasium simulator to replay, as in your own ``EnvBase``, EnvPool or ALE's
      vector environment (for Atari, use a ``SyncVectorEnv``);
    - an ``AsyncVectorEnv`` in next-step mode is inside a wrapper, or has no shared memory;
    - a replay leads to another observation, as in the first episode of a run without a seed; or
    - an episode is over 110,000 steps of the simulator long.

    The buffer, the finished episodes, the normalisers and the random generators come back all the
    same, and transitions that an n-step transform held back are stored as at a truncation.
    :func:`explain` says beforehand which it will be. With ``async_collection=True`` the hook needs
    a :class:`ThrottledOptimizerHook`.

    **Wrappers, transforms and your own policy modules** are not replayed. Their attributes come
    back as they were saved, even if you have since changed a constant: numbers, arrays and tensors
    of up to 16 MB, lists, deques, sets and dictionaries of those, random generators, and the same
    within plain objects of your own classes. Strings, dataclasses and other objects stay as the
    resumed program builds them.

    Two things can differ from the unbroken run. Where environments spend a step on a reset,
    episodes that end in one rollout may be listed in another order. And a
    :class:`TrajectorySampler` on an off-policy buffer does not join rows across a save.

    Args:
        directory: The run's own folder. It is made if need be.
        every: The transitions from one save to the next. The end of the run is saved too.
        keep: How many saves stay. With more than one, a damaged save does not end the run.
        replay: Whether an episode may be played again to restore it. That really steps the
            environment, which may be a robot or a service. By default it is done only in
            Gymnasium's own simulators and in ALE.

    Examples:
        >>> import tempfile
        >>> ResumeHook(tempfile.mkdtemp(), every=10_000, keep=2).register(trainer)
        >>> trainer.train()
    """

    # It comes last, so that no other hook's start can change what it has restored.
    _priority = Priority.RESUME
    _name = "resume"
    _may_join_late = False
    _needs_finite_data = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int = 10_000,
        keep: int = 2,
        replay: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
            raise TypeError(f"directory must be the path of a folder, got {directory!r}.")
        if not isinstance(replay, bool | None):
            raise TypeError(f"replay must be True, False or None, got {replay!r}.")
        self._every = whole_number("every", every)
        self._replay = replay
        self._rotation = CheckpointRotation(directory, keep_last=whole_number("keep", keep))
        self._component: _Component | None = None  # made when training first starts
        self._loaded: _Saved | None = None  # from the load until the episodes are restored

    @property
    def directory(self) -> Path:
        """The run's folder, as an absolute path."""
        return self._rotation.directory

    def _admit(self, facts: Facts) -> str:
        trainer = facts.trainer
        if trainer.checkpoint_rotation is not None or trainer.save_trainer_file is not None:
            raise Refusal(
                "the trainer has a checkpoint_rotation or a save_trainer_file, and ResumeHook "
                "saves in its place",
                fix="Leave that out, and give its folder to the hook.",
            )
        return super()._admit(facts)

    @contextmanager
    def _running(self, facts: Facts) -> Iterator[None]:
        """Load before the other hooks plan, since they go on from their saved counts."""
        _check_can_pause(facts)
        trainer = facts.trainer
        trainer.checkpoint = trainer.checkpoint or _quick_checkpoint()
        self._component = component = self._component or _Component(facts, self._replay)
        with (
            exclusive(self.directory),
            trainer.stop_on_signal(),
            closing(Interceptors()) as interceptors,
        ):
            save = latest_whole_save(self.directory)
            self._loaded = None if save is None else _load(facts, save, component.settings)
            # Only now, since a strict load fails on a component that the save lacks.
            checkpoint_guard.guard_checkpoint(trainer)
            if COMPONENT not in trainer.checkpoint:
                trainer.checkpoint.register(COMPONENT, component)
            # The logs of a folder that is new may be another run's.
            mark = self.directory / ".started"
            if save or mark.exists():
                drop_steps_after(trainer.logger, trainer.collected_frames)
            mark.touch()
            episodes.shield_workers(facts)
            if component.fallback_reason is None:
                episodes.record(facts, interceptors)
            yield

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> ResumePlan:
        _check_can_pause(facts)
        # The trainer saves once more frames than its interval have passed.
        interval = self._every * facts.frames_per_transition - 1
        fixes = [save_points.FIX]
        if facts.anneals_epsilon:
            fixes.append(epsilon_on_resume.FIX)
        if self._component:  # training has started, and the workers may be too busy to be asked
            reason = self._component.fallback_reason
        else:
            reason = episodes.fallback_reason(facts, self._replay)
        return ResumePlan(
            edits=[
                *save_points.save_with(self._rotation, facts),
                Override(facts.trainer, "save_trainer_interval", interval),
                Call(partial(self._go_on, facts, reason)),
            ],
            fixes=fixes,
            needs_train="ResumeHook saves between the trainer's rollouts. Call trainer.train().",
            directory=self.directory,
            every=self._every,
            latest=next(iter(saves_in(self.directory)), None),
            why_new_episodes=reason,
        )

    def _go_on(self, facts: Facts, reason: str | None) -> None:
        """Restore the saved episodes. Start new ones if there is a ``reason``, or if that fails."""
        trainer = facts.trainer
        saved, self._loaded = self._loaded, None
        if not facts.remote_learner:
            epsilon_on_resume.resume_exploration(trainer)
        if saved is None or trainer.collected_frames >= trainer.total_frames:
            return
        if not saved:
            reason = "it was saved without ResumeHook"
        else:
            try:
                episodes.restore_episodes(facts, saved["episodes"], whole=reason is None)
            except Exception as error:  # a replay runs a simulator's code, which may raise anything
                reason = str(error).rstrip(".")
        if reason is not None:
            warn(f"ResumeHook: the run goes on with new episodes, because {reason}.")
            start_new_episodes(facts)


class _Component:
    """The hook's part of a checkpoint.

    The hook reads it itself, so that a program without the hook can load the checkpoint too.

    Attributes:
        settings: Those of the program as it was built, before a load or a schedule changed any.
        fallback_reason: Why a resumed run will start new episodes, if that is known beforehand.
    """

    def __init__(self, facts: Facts, replay: bool | None) -> None:
        self._facts = facts
        self.settings = settings_of(facts)
        self.fallback_reason = episodes.fallback_reason(facts, replay)

    def state_dict(self) -> _Saved:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "episodes": episodes.save_episodes(self._facts, whole=self.fallback_reason is None),
        }

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        pass


def _quick_checkpoint() -> Checkpoint:
    """By default a save makes a file for each tensor, which is most of what a small one costs."""
    checkpoint = Checkpoint()
    in_one_file = StateDictCheckpointAdapter("consolidated")
    for kind in (TensorDictModuleBase, Optimizer, BaseCollector):
        checkpoint.register_adapter(kind, in_one_file)
    return checkpoint


def _load(facts: Facts, save: Path, settings: Mapping[str, str]) -> _Saved:
    """Load ``save`` into the trainer if it has these ``settings``, and return the hook's part."""
    trainer, manifest = facts.trainer, Checkpoint.manifest(save)
    saved = Checkpoint.read_component(save, COMPONENT, default={})
    if saved:
        check_format(saved, "ResumeHook", FORMAT_VERSION)
    if checkpoint_guard.FIRST_COMPONENT in manifest["components"]:
        checkpoint_guard.guard_checkpoint(trainer)
    wait_for_evaluations(facts)  # one may have begun in the setup stage
    if trainer.collected_frames == manifest["metadata"].get("collected_frames"):
        # The user has loaded it, perhaps before there was a component to take this part.
        last = {checkpoint_guard.LAST_COMPONENT} & manifest["components"].keys()
        trainer.checkpoint.load(save, components=last)
    else:
        saved_settings = saved.get("settings", {})
        # A setting that only one side has may come from another version of a library.
        shared = {name: settings[name] for name in sorted(settings.keys() & saved_settings.keys())}
        try:
            check_settings(saved_settings, shared, _ON_PURPOSE)
            trainer.load_from_file(save, strict="error")
        except (Refusal, CheckpointError) as error:
            raise ValueError(f"{save} cannot be resumed: {_in_plain_words(error)}") from error
        update_progress_bar(trainer)
    checkpoint_guard.take_over_episodes(trainer)
    return saved


def _check_can_pause(facts: Facts) -> None:
    if facts.trainer.async_collection:
        raise Refusal(
            "the trainer starts its asynchronous collection before any hook can load a save",
            fix="Register a ThrottledOptimizerHook too, which holds collection back until then.",
        )


def _in_plain_words(error: Refusal | CheckpointError) -> str:
    missing = getattr(getattr(error, "result", None), "missing", None)
    if not missing:
        return str(error.__cause__ or error)
    return (
        f"the run was saved without {sorted(missing)}. Leave that out to go on with this run, or "
        f"start a new run in another folder. To add it in your own program, {_ON_PURPOSE}."
    )
