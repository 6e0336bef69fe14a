"""The hook that saves a run, and goes on from its latest save."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypedDict

from torchrl.checkpoint import Checkpoint, CheckpointError, CheckpointRotation

from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.common.numbers import check_format, whole_number
from torchrl_ext.common.taps import Taps
from torchrl_ext.host.trainers import update_progress_bar
from torchrl_ext.loop import checkpoints
from torchrl_ext.loop.edits import Add, Call, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import Hook
from torchrl_ext.loop.plans import ResumePlan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.loop.stock_hooks import waits_for_evaluations
from torchrl_ext.loop.unsaved import FORMAT_VERSION, start_new_episodes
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

    The episodes that were under way go on too, so the resumed run is the one that never stopped.
    SIGTERM and Ctrl-C end the rollout, save, and have ``train()`` return. Loading unpickles, so
    resume only from a folder that you trust.

    Args:
        directory: The run's own folder. It is made if need be.
        every: The transitions from one save to the next. The end of the run is saved too.
        keep: How many saves stay. With more than one, a damaged save does not end the run.
        replay: Whether an episode may be played again to restore it, which really steps the
            environment. By default, only in Gymnasium's own simulators and in ALE.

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
        self._every, self._replay = whole_number("every", every), replay
        self._rotation = CheckpointRotation(directory, keep_last=whole_number("keep", keep))
        self._component: _Component | None = None
        self._saved: _Saved | None = None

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
        trainer, taps = facts.trainer, Taps()
        trainer.checkpoint = trainer.checkpoint or Checkpoint()
        self._component = component = self._component or _Component(facts, self._replay)
        with exclusive(self.directory), trainer.stop_on_signal():
            save = latest_whole_save(self.directory)
            if save is not None:
                self._saved = self._load(facts, save, component.settings)
                checkpoints.take_over_episodes(trainer)
            checkpoints.guard(trainer)
            if COMPONENT not in trainer.checkpoint:
                trainer.checkpoint.register(COMPONENT, component)
            # The logs of a folder that is new may be another run's.
            if save or (self.directory / ".started").exists():
                drop_steps_after(trainer.logger, trainer.collected_frames)
            (self.directory / ".started").touch()
            episodes.shield_workers(facts)
            try:
                if component.obstacle is None:
                    episodes.record(facts, taps)
                yield
            finally:
                taps.remove()

    def _load(self, facts: Facts, save: Path, settings: Mapping[str, str]) -> _Saved:
        """Load ``save`` into the trainer if its settings agree, and return the hook's own part."""
        trainer, manifest = facts.trainer, Checkpoint.manifest(save)
        saved = Checkpoint.read_component(save, COMPONENT, default={})
        if saved:
            check_format(saved, "ResumeHook", FORMAT_VERSION)
        if checkpoints.FIRST in manifest["components"]:
            checkpoints.guard(trainer)
        for wait in waits_for_evaluations(facts):  # one may have begun in the setup stage
            wait()
        if trainer.collected_frames == manifest["metadata"].get("collected_frames"):
            # The user has loaded it, perhaps before there was anything to take this part.
            trainer.checkpoint.load(save, components={checkpoints.LAST} & {*manifest["components"]})
            return saved
        # A setting that only one side has may come from another version of a library.
        shared = sorted(settings.keys() & saved.get("settings", {}).keys())
        was, now = ({name: x[name] for name in shared} for x in (saved.get("settings"), settings))
        try:
            checkpoints.check_settings(was, now, _ON_PURPOSE)
            trainer.load_from_file(save, strict="error")
        except (Refusal, CheckpointError) as error:
            raise ValueError(f"{save} cannot be resumed: {_in_plain_words(error)}") from error
        update_progress_bar(trainer)
        return saved

    def _plan(self, family: Sequence[Hook], facts: Facts) -> ResumePlan:
        _check_can_pause(facts)
        trainer, component = facts.trainer, self._component
        skip = facts.frames_per_transition
        rotation = Override(trainer, "checkpoint_rotation", self._rotation)
        storage = None if is_remote(facts.buffer) else getattr(facts.buffer, "storage", None)
        last_frame = getattr(facts.collector, "total_frames", 0) * skip
        return ResumePlan(
            edits=[
                rotation,
                Override(trainer, "save_trainer_interval", self._every * skip - 1),
                Add("post_steps", partial(self._before_a_save, rotation, storage, last_frame)),
                Call(partial(self._go_on, facts)),
            ],
            needs_train="ResumeHook saves between the trainer's rollouts. Call trainer.train().",
            directory=self.directory,
            every=self._every,
            latest=next(iter(saves_in(self.directory)), None),
            obstacle=component.obstacle if component else episodes.obstacle(facts, self._replay),
        )

    def _before_a_save(self, rotation: Override, storage: object, last_frame: float) -> None:
        # TorchRL cannot save a buffer that has had no rows yet. Nothing has been learnt by then.
        rotation.set(self._rotation if getattr(storage, "initialized", True) else None)
        # The trainer saves at its own end and at a stop, but not when its collector runs out.
        if 0 < last_frame <= self._trainer.collected_frames:
            self._trainer.request_stop("the collector has made all its frames")

    def _go_on(self, facts: Facts) -> None:
        trainer, saved, component = facts.trainer, self._saved, self._component
        self._saved = None
        if not facts.remote_learner:
            checkpoints.resume_exploration(trainer)
        if saved is None or trainer.collected_frames >= trainer.total_frames:
            return
        assert component is not None
        reason = component.obstacle if saved else "it was saved without ResumeHook"
        try:
            if saved:
                episodes.restore_episodes(facts, saved["episodes"], whole=reason is None)
        except Exception as error:  # a replay runs a simulator's code, which may raise anything
            reason = str(error).rstrip(".")
        if reason is not None:
            warn(f"ResumeHook: the run goes on with new episodes, because {reason}.")
            start_new_episodes(facts)


class _Component:
    """The hook's part of a checkpoint. The hook reads it itself, so others load without it."""

    def __init__(self, facts: Facts, replay: bool | None) -> None:
        self._facts, self.settings = facts, settings_of(facts)
        self.obstacle = episodes.obstacle(facts, replay)

    def state_dict(self) -> _Saved:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "episodes": episodes.save_episodes(self._facts, whole=self.obstacle is None),
        }

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        pass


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
