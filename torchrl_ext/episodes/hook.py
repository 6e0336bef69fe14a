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

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import count_rows
from torchrl_ext.episodes.mailbox import Episode
from torchrl_ext.episodes.watch import Watch, check_reachable
from torchrl_ext.host.rollouts import after_each_rollout
from torchrl_ext.host.trainers import log_values
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts, read_facts, runs_ahead
from torchrl_ext.loop.hook import Hook
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority

RECENT = 100


class EpisodeStatsHook(Hook):
    """Log the return and the length of every episode that ends.

    The return is counted at the innermost environment, in whatever process that runs. So it is
    from before any wrapper, transform or op has scaled, clipped or normalised the rewards.

    The trainer's logger gets ``episode/return`` and ``episode/length`` for each episode, and
    ``episode/return/<group>`` for each group of agents. The logger and the progress bar also get
    ``episode/mean_return`` and ``episode/mean_length``, the means of the last 100 episodes.

    Attributes:
        transitions: For each episode, the transitions that the run had collected when it ended.
        returns: Its return. Without a reward for the whole team, it is the mean of the groups'.
        lengths: Its number of steps.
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

    def __init__(self) -> None:
        super().__init__()
        self.transitions: list[int] = []
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.group_returns: dict[str, list[float]] = {}
        self._first_frame = self._frames = 0
        self._is_shown = False
        self._watch: Watch | None = None

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        super().register(trainer, name)
        if trainer.async_collection:  # TorchRL starts collecting before any setup op
            self._watch = Watch(read_facts(trainer).collector, trainer.collected_frames > 0)

    @contextmanager
    def watch(self, collector: BaseCollector, *, logger: Logger | None = None) -> Iterator[None]:
        """Record the episodes of a hand-written loop, which goes inside the ``with`` block.

        The lists are up to date whenever the collector yields a rollout.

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
            with after_each_rollout(collector, partial(self._log_rollout, collector, logger)):
                yield
            if getattr(collector, "replay_buffer", None) is not None:  # it may have yielded nothing
                self._collect(collector.stats()["frames"], 1, False, logger)
        finally:
            self._end()

    def state_dict(self) -> dict[str, object]:
        """The finished episodes. ``ResumeHook`` saves those under way, with their environments."""
        columns = [self.transitions, self.returns, self.lengths, *self.group_returns.values()]
        table = torch.tensor(columns, dtype=torch.float64) if self.returns else None
        return super().state_dict() | {"episodes": table, "groups": list(self.group_returns)}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        self._check_state(state_dict)
        table = cast(Tensor | None, state_dict["episodes"])
        transitions, returns, lengths, *groups = [[]] * 3 if table is None else table.tolist()
        self.transitions, self.lengths = [*map(int, transitions)], [*map(int, lengths)]
        names = cast(list[str], state_dict["groups"])
        self.returns, self.group_returns = list(returns), dict(zip(names, groups, strict=True))

    def _check_state(self, state_dict: Mapping[str, object]) -> None:
        super()._check_state(state_dict)
        table, groups = state_dict.get("episodes", ()), state_dict.get("groups")
        shape = table.shape[:-1] if isinstance(table, Tensor) else (3,) if table is None else ()
        if not isinstance(groups, list) or shape != (3 + len(groups),):
            raise ValueError("EpisodeStatsHook's saved state is damaged, or is another hook's.")

    def _admit(self, facts: Facts) -> str:
        if facts.trainer.async_collection:
            check_reachable(facts.collector)
        return super()._admit(facts)

    def _plan(self, family: Sequence[Hook], facts: Facts) -> Plan:
        check_reachable(facts.collector)
        # The Ray learner skips the stages of a rollout that it is not handed.
        stage = "post_steps" if facts.remote_learner else "pre_steps_log"
        watching = Call(partial(self._start, facts), self._end)
        return Plan(edits=[watching, Add(stage, partial(self._log, facts))])

    def _start(self, facts: Facts) -> None:
        self._first_frame = self._frames = facts.trainer.collected_frames
        self._is_shown = False
        if self._watch is not None and self._watch.collector is facts.collector:
            return
        if facts.trainer.async_collection:
            raise Refusal(
                "the collector runs in the background, and EpisodeStatsHook did not see it start",
                so="it is too late to reach the environments",
                fix="Register the hook once the trainer has its collector and async_collection.",
            )
        self._watch = Watch(facts.collector, resumed=self._frames > 0)

    def _end(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = None

    def _log(self, facts: Facts, rollout: TensorDictBase | None = None) -> None:
        trainer = facts.trainer
        skip = facts.frames_per_transition
        wait = not facts.lags or trainer.collected_frames >= trainer.total_frames
        have_ended = self._collect(trainer.collected_frames, skip, wait, trainer.logger)
        if have_ended or (self.returns and not self._is_shown):
            log_values(trainer, {"log_pbar": True, **self._means()})
            self._is_shown = True

    def _log_rollout(
        self, collector: BaseCollector, logger: Logger | None, rollout: TensorDictBase
    ) -> None:
        frames = self._frames + count_rows(rollout)
        if self._collect(frames, 1, not runs_ahead(collector), logger) and logger is not None:
            for name, mean in self._means().items():
                logger.log_scalar(name, mean, step=frames)

    def _collect(self, frames: int, skip: int, wait: bool, logger: Logger | None) -> bool:
        """Keep and log the episodes that ended within ``frames``, and return whether any did."""
        watch = cast(Watch, self._watch)
        before, self._frames = self._frames, frames
        episodes = watch.take(wait)
        for episode in episodes:
            # This is exact if the environments keep pace. If not, it is within the newest frames.
            end = self._first_frame + episode.end * watch.num_envs * skip
            end = min(max(end, before + skip), frames)
            for key, value in self._keep(episode, end // skip).items():
                if logger is not None:  # a trainer's log_interval would drop short episodes
                    logger.log_scalar(f"episode/{key}", value, step=end)
        return bool(episodes)

    def _means(self) -> dict[str, float]:
        return {
            "episode/mean_return": fmean(self.returns[-RECENT:]),
            "episode/mean_length": fmean(self.lengths[-RECENT:]),
        }

    def _keep(self, episode: Episode, transitions: int) -> dict[str, float]:
        groups = dict(episode.returns)
        whole = groups.pop("") if "" in groups else fmean(groups.values())
        # A resumed run may have other groups, and each list has an entry for every episode.
        for name in self.group_returns | groups:
            earlier = self.group_returns.get(name) or [math.nan] * len(self.returns)
            earlier.append(groups.get(name, math.nan))
            self.group_returns[name] = earlier
        self.transitions.append(transitions)
        self.returns.append(whole)
        self.lengths.append(episode.length)
        own = {f"return/{name}": value for name, value in groups.items()}
        return {"return": whole, "length": episode.length, **own}
