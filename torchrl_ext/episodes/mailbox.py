"""Bring finished episodes to the process that logs them.

A worker cannot be asked for them while it collects, and a pipe that nobody reads would block it.
So each appends them to a file of its own, before the step that ended them returns.
"""

import contextlib
import json
import os
import tempfile
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

WHOLE_TEAM = ""
"""The group of a reward that belongs to no group of agents."""


class Episode(NamedTuple):
    """A finished episode."""

    end: int
    """The transitions that its environment had made when it ended, since recording began."""
    length: int
    """In transitions."""
    returns: dict[str, float]
    """By group of agents, or under ``WHOLE_TEAM``."""


class Outbox(NamedTuple):
    """Where another process on this machine puts its episodes."""

    directory: Path

    def put(self, episode: Episode) -> None:
        file = self.directory / f"{os.getpid()}-{threading.get_ident()}.jsonl"
        # Once the mailbox is closed, nobody wants them.
        with contextlib.suppress(FileNotFoundError), file.open("a") as lines:
            lines.write(json.dumps(episode) + "\n")

    def for_workers(self) -> "Outbox":
        """A worker's own workers write to the same folder."""
        return self


class Mailbox:
    """Holds the episodes of this process and of its workers until they are taken."""

    def __init__(self) -> None:
        self._episodes: deque[Episode] = deque()  # a collector's thread may be adding to it
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        self._bytes_read: dict[Path, int] = {}

    def put(self, episode: Episode) -> None:
        self._episodes.append(episode)

    def for_workers(self) -> Outbox:
        """Return what a worker process can be sent, to put its episodes into."""
        self._directory = self._directory or tempfile.TemporaryDirectory(
            prefix="torchrl_ext_episodes_", ignore_cleanup_errors=True
        )
        return Outbox(Path(self._directory.name))

    def take(self) -> list[Episode]:
        """Return the episodes that have arrived since the last call."""
        episodes = [self._episodes.popleft() for _ in range(len(self._episodes))]
        if self._directory is not None:
            for file in Path(self._directory.name).iterdir():
                episodes += self._read(file)
        return episodes

    def close(self) -> None:
        """Delete the workers' files."""
        if self._directory is not None:
            self._directory.cleanup()

    def _read(self, file: Path) -> list[Episode]:
        """The new lines of a worker's file, less one that it is still writing."""
        with file.open("rb") as stream:
            stream.seek(self._bytes_read.get(file, 0))
            *lines, unfinished = stream.read().split(b"\n")
            self._bytes_read[file] = stream.tell() - len(unfinished)
        return [Episode(*json.loads(line)) for line in lines]
