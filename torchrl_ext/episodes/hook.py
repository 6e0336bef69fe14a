"""The hook that logs the true return of every episode."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.record.loggers import Logger
from torchrl.trainers import Trainer

from torchrl_ext.attach.hook import Hook
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import positive_ratio
from torchrl_ext.common.rollouts import count_rows
from torchrl_ext.episodes.display import RECENT, PlainLines, show_on_bar
from torchrl_ext.episodes.mailbox import WHOLE_TEAM, Episode
from torchrl_ext.episodes.watch import Watch, check_reachable
from torchrl_ext.host.rollouts import after_each_rollout
from torchrl_ext.host.trainers import close_progress_bar, log_values
from torchrl_ext.loop.edits import Add, Call, Edit
from torchrl_ext.loop.facts import Facts, read_facts, runs_ahead
from torchrl_ext.loop.plans import Plan

_FIXED_ROWS = 3  # of the saved table: transitions, returns and lengths. Each group adds one.


class EpisodeStatsHook(Hook):
    """Log the return and the length of every episode that ends. It changes no result of training.

    The trainer's logger gets ``episode/return`` and ``episode/length`` for each episode, whatever
    its ``log_interval``, and ``episode/return/<group>`` for each group of agents. The means of the
    last 100 episodes are logged as ``episode/mean_return`` and ``episode/mean_length``, which
    ``EarlyStopping`` can monitor. The progress bar shows them as ``return`` and ``length``, in
    place of TorchRL's statistics of single steps.

    **Which rewards it adds up.** Those of the innermost environment, in whatever process that
    runs: ``env.unwrapped`` in Gymnasium, or the ``EnvBase`` beneath all transforms. So no wrapper,
    transform, ``postproc`` or op changes a return, and a bonus that one adds is not part of it.
    EnvPool clips inside, but reports the game's score too, and the hook logs that. ALE's vector
    environment reports none, so the hook warns if it clips rewards or ends episodes with a life.

    **Which episodes count.** Those that are terminated or truncated, by the simulator or by a
    limit further out. If a wrapper reports a lost life as a termination and lets the game go on,
    the episode is the whole game. One that is given up does not count: by ``reset_at_each_iter``,
    by a resume that starts new episodes, or because it began before ``train()``. Nor does one
    that you play with ``env.rollout`` on the collector's environment.

    **What it refuses,** rather than log a return that may have been changed: a collector that
    gives no way to its environments, such as a ``DistributedCollector`` or an ``RPCCollector``;
    an ``AsyncEnvPool`` whose worker processes are running; and an ``EnvBase`` that has no reward
    until a transform adds one.

    Args:
        print_every: If the trainer has no progress bar, as when tqdm is not installed, the means
            go to standard error at most every so many seconds, and at the end. None prints nothing.

    Attributes:
        transitions: For each episode, the transitions that the run had collected when it ended.
            That is exact if all environments keep pace, and otherwise lies within the rollout
            after which the episode was logged.
        returns: Its return. Without a reward for the whole team, it is the mean of the groups'.
        lengths: Its number of transitions, so a step that skips frames counts once. Steps that a
            transform such as ``MultiAction`` or ``NoopResetEnv`` makes may count too.
        group_returns: The same list for each group of agents, as the mean of the group's agents.

    Examples:
        >>> stats = EpisodeStatsHook()
        >>> stats.register(trainer)
        >>> trainer.train()
        >>> len(stats.returns) == len(stats.lengths) > 0
        True
    """

    _priority = Priority.EPISODE_STATS
    _name = "episode_stats"
    _may_join_late = False
    _is_saved = True

    def __init__(self, *, print_every: float | None = 10) -> None:
        super().__init__()
        if print_every is not None:
            positive_ratio("print_every", print_every)
        self._print_every = print_every
        self.transitions: list[int] = []
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.group_returns: dict[str, list[float]] = {}
        self._watch: Watch | None = None
        self._first_frame = 0  # the run's count when the watch began
        self._frames = 0  # and when episodes were last taken from it
        self._has_logged_means = False

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        super().register(trainer, name)
        if trainer.async_collection:  # TorchRL starts collecting before any setup op
            self._watch = Watch(read_facts(trainer).collector, resumed=trainer.collected_frames > 0)

    @contextmanager
    def watch(self, collector: BaseCollector, *, logger: Logger | None = None) -> Iterator[None]:
        """Record the episodes of a hand-written loop, which goes inside the ``with`` block.

        The lists are up to date whenever the collector yields a rollout, or when the block ends if
        its workers fill a buffer. Nothing is printed.

        Args:
            collector: The one that the loop iterates over.
            logger: A TorchRL logger, which then gets what a trainer's would.
        """
        if not isinstance(collector, BaseCollector):
            raise TypeError(f"watch needs a TorchRL collector, got {type(collector).__name__}.")
        if self._trainer is not None or self._watch is not None:
            raise ValueError("this hook is already in use. Build one for each collector.")
        self._first_frame = self._frames = collector.stats().get("frames", 0)
        self._watch = Watch(collector)
        try:
            with after_each_rollout(collector, partial(self._log_in_a_loop, collector, logger)):
                yield
            if getattr(collector, "replay_buffer", None) is not None:  # it may have yielded nothing
                self._take_episodes(collector.stats()["frames"], logger, wait=False)
        finally:
            self._end()

    def state_dict(self) -> dict[str, object]:
        """The finished episodes. ``ResumeHook`` saves those under way, with their environments.

        ``groups`` names any groups of agents. ``episodes`` is None before the first episode, and
        then has a column for each: its transitions, return, length, and each group's return.
        """
        rows = [self.transitions, self.returns, self.lengths, *self.group_returns.values()]
        table = torch.tensor(rows, dtype=torch.float64) if self.returns else None
        return super().state_dict() | {"episodes": table, "groups": list(self.group_returns)}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        self._check_state(state_dict)
        table = cast(Tensor, _table_of(state_dict))
        self.transitions = table[0].long().tolist()
        self.returns = table[1].tolist()
        self.lengths = table[2].long().tolist()
        groups = cast(list[str], state_dict["groups"])
        self.group_returns = dict(zip(groups, table[_FIXED_ROWS:].tolist(), strict=True))

    def _check_state(self, state_dict: Mapping[str, object]) -> None:
        super()._check_state(state_dict)
        shape, groups = getattr(_table_of(state_dict), "shape", ()), state_dict.get("groups")
        if not isinstance(groups, list) or shape[:-1] != (_FIXED_ROWS + len(groups),):
            raise ValueError("EpisodeStatsHook's saved state is damaged, or is another hook's.")

    def _admit(self, facts: Facts) -> str:
        if facts.trainer.async_collection:
            check_reachable(facts.collector)
        return super()._admit(facts)

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        check_reachable(facts.collector)
        edits: list[Edit] = [Call(partial(self._start, facts), self._end)]
        lines = None
        if facts.trainer.progress_bar:
            edits.append(Add("post_steps", self._show_on_bar))
            edits.append(Call(end=partial(close_progress_bar, facts.trainer)))
        elif self._print_every is not None:
            lines = PlainLines(self._print_every)
            edits.append(Call(end=partial(self._print, lines)))
        # The Ray learner skips the stages of a rollout that it is not handed.
        stage = "post_steps" if facts.remote_learner else "pre_steps_log"
        return Plan(edits=[Add(stage, partial(self._log_in_a_trainer, facts, lines)), *edits])

    def _start(self, facts: Facts) -> None:
        self._first_frame = self._frames = facts.trainer.collected_frames
        self._has_logged_means = False
        if self._watch is not None and self._watch.collector is facts.collector:
            return  # it began at registration
        if facts.trainer.async_collection:
            raise Refusal(
                "the collector runs in the background, and EpisodeStatsHook did not see it start",
                so="it is too late to reach the environments",
                fix="Register the hook once the trainer has its collector and async_collection.",
            )
        self._watch = Watch(facts.collector, resumed=self._frames > 0)

    def _end(self) -> None:
        cast(Watch, self._watch).close()
        self._watch = None

    def _log_in_a_trainer(
        self, facts: Facts, lines: PlainLines | None, rollout: TensorDictBase | None = None
    ) -> None:
        trainer = facts.trainer
        frames = trainer.collected_frames
        # Waiting for a worker that is collecting would hold the learner up, until the very end.
        wait = not facts.lags or frames >= trainer.total_frames
        have_ended = self._take_episodes(frames, trainer.logger, wait, facts.frames_per_transition)
        # A resumed run has means before any of its own episodes has ended.
        if have_ended or (self.returns and not self._has_logged_means):
            log_values(trainer, self._means())
            self._has_logged_means = True
            if lines is not None and lines.is_due():
                self._print(lines)

    def _log_in_a_loop(
        self, collector: BaseCollector, logger: Logger | None, rollout: TensorDictBase
    ) -> None:
        frames = self._frames + count_rows(rollout)
        have_ended = self._take_episodes(frames, logger, wait=not runs_ahead(collector))
        if have_ended and logger is not None:
            for name, mean in self._means().items():
                logger.log_scalar(name, mean, step=frames)

    def _show_on_bar(self) -> None:
        show_on_bar(self._trainer, self.returns, self.lengths)

    def _print(self, lines: PlainLines) -> None:
        lines.show(self._trainer, self.returns, self.lengths)

    def _take_episodes(
        self, frames: int, logger: Logger | None, wait: bool, frame_skip: int = 1
    ) -> bool:
        """Keep and log the episodes that ended within ``frames``, and return whether any did."""
        watch = cast(Watch, self._watch)
        earliest, self._frames = self._frames + frame_skip, frames
        episodes = watch.take(wait)
        for episode in episodes:
            # This is exact if the environments keep pace. If not, it is within the newest frames.
            last_frame = self._first_frame + episode.end * watch.num_envs * frame_skip
            last_frame = min(max(last_frame, earliest), frames)
            values = self._keep(episode, last_frame // frame_skip)
            if logger is not None:  # directly, since a trainer's log_interval would drop some
                for name, value in values.items():
                    logger.log_scalar(name, value, step=last_frame)
        return bool(episodes)

    def _keep(self, episode: Episode, transitions: int) -> dict[str, float]:
        """Add an episode to the lists, and return what to log of it."""
        groups = dict(episode.returns)
        whole = groups.pop(WHOLE_TEAM) if WHOLE_TEAM in groups else fmean(groups.values())
        values = {"episode/return": whole, "episode/length": episode.length}
        # A resumed run may have other groups, and each list has an entry for every episode.
        for name, value in groups.items():
            values[f"episode/return/{name}"] = value
            if name not in self.group_returns:
                self.group_returns[name] = [math.nan] * len(self.returns)
        for name, returns in self.group_returns.items():
            returns.append(groups.get(name, math.nan))
        self.transitions.append(transitions)
        self.returns.append(whole)
        self.lengths.append(episode.length)
        return values

    def _means(self) -> dict[str, float]:
        return {
            "episode/mean_return": fmean(self.returns[-RECENT:]),
            "episode/mean_length": fmean(self.lengths[-RECENT:]),
        }


def _table_of(state_dict: Mapping[str, object]) -> object:
    table = state_dict.get("episodes", "missing")
    return torch.empty(_FIXED_ROWS, 0) if table is None else table
