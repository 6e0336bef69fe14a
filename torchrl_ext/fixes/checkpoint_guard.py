"""Have a trainer's ``Checkpoint`` load a checkpoint whole, or not at all.

TorchRL's fault: a ``Checkpoint`` loads its components one by one, and a failure leaves the earlier
ones loaded. A checkpoint that is a directory also has no checksums, so damage goes unnoticed.

Components are saved and loaded in the order of their names. So the workaround adds one that comes
before all others and checks, and one that comes after all others and writes the checksums. The
last also carries the state of :mod:`~torchrl_ext.fixes.unsaved_state`. Their names and files are
in users' checkpoints, and cannot change:

- ``0_torchrl_ext_guard`` has ``hooks.pt``, a copy of the ``state_dict`` of each hook with state.
- ``zz_torchrl_ext_checksums`` has ``crc32.json``, with the CRC-32 of every file. From format 3 on
  it also has ``unsaved.pt``, with ``normalizers`` and ``held_back``.

Any hook with state adds them, with or without a ``ResumeHook``. A load then raises, and loads
nothing, if the checkpoint is damaged, has a newer format, or has other normalisers or other
settings of those hooks. A ``Checkpoint`` whose ``strict`` is not ``"error"`` loads the rest all the
same, and ``train()`` then raises. The Ray learner loads its buffer and collector before the check.
"""

import json
import zlib
from functools import partial
from pathlib import Path

import torch
from torchrl.trainers import Trainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.fixes import unsaved_state
from torchrl_ext.host.trainers import registered_modules
from torchrl_ext.loop.checkpoints import CheckedState
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts, read_facts
from torchrl_ext.loop.finite import check_params
from torchrl_ext.loop.plans import Plan

FIX = "A checkpoint that is damaged or does not fit is refused before any of it is loaded."

FIRST_COMPONENT = "0_torchrl_ext_guard"
LAST_COMPONENT = "zz_torchrl_ext_checksums"
_HOOKS_FILE = "hooks.pt"
_UNSAVED_FILE = "unsaved.pt"
_CHECKSUMS_FILE = "crc32.json"
_BLOCK_BYTES = 2**20  # a replay buffer's file may not fit into memory twice

_read = partial(torch.load, map_location="cpu", weights_only=True)


def guard_checkpoint(trainer: Trainer) -> None:
    """Add the two components to the trainer's ``Checkpoint``, if it has one. They stay for good."""
    if trainer.checkpoint is not None and FIRST_COMPONENT not in trainer.checkpoint:
        first = _FirstComponent(trainer)
        trainer.checkpoint.register(FIRST_COMPONENT, first)
        trainer.checkpoint.register(LAST_COMPONENT, _LastComponent(trainer, first))


def plan(facts: Facts) -> Plan:
    """Start new episodes if a checkpoint was loaded, and refuse one that was loaded in part."""
    last = getattr(facts.trainer.checkpoint, "components", {}).get(LAST_COMPONENT)
    if last is None:
        return Plan(edits=[])
    if last.ignored_error is not None:
        raise Refusal(
            "the hooks refused a checkpoint, and a Checkpoint whose strict is not 'error' loaded "
            "the rest of it",
            so="the run would go on from a mixture of two states",
            fix=f"Build the trainer anew, and deal with their reason: {last.ignored_error}",
        )
    return Plan(edits=[Call(last.end_old_episodes)], fixes=[FIX, unsaved_state.FIX])


def take_over_episodes(trainer: Trainer) -> None:
    """Say that the caller will go on with the episodes of a loaded checkpoint, or end them."""
    guard_checkpoint(trainer)
    trainer.checkpoint.components[LAST_COMPONENT].has_old_episodes = False


def damaged_file(checkpoint: Path) -> str | None:
    """Name a file of a checkpoint directory that is missing, or that differs from its checksum."""
    components = checkpoint / "components"
    try:
        [listing] = components.glob(f"*/{_CHECKSUMS_FILE}")
        for name, checksum in json.loads(listing.read_text()).items():
            if _checksum(components / name) != checksum:
                return name
    except (OSError, ValueError) as error:
        return getattr(error, "filename", _CHECKSUMS_FILE)
    return None


class _FirstComponent:
    """Saves a copy of the hooks' states, and checks the whole checkpoint before it is loaded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.error: Exception | None = None

    def dump(self, path: Path) -> None:
        check_params(self._trainer.loss_module)
        # Wait for background collection, so that the buffer and the counts are of one moment.
        getattr(self._trainer.collector, "settle", lambda: None)()
        states = {name: hook.state_dict() for name, hook in self._hooks().items()}
        torch.save(states, path / _HOOKS_FILE)

    def load(self, path: Path) -> None:
        self.error = None
        try:
            self._check(path)
        except Exception as error:
            self.error = error
            raise

    def _hooks(self) -> dict[str, CheckedState]:
        modules = registered_modules(self._trainer)
        return {name: hook for name, hook in modules.items() if isinstance(hook, CheckedState)}

    def _check(self, path: Path) -> None:
        checkpoint = path.parents[1]
        # An archive has checksums of its own, and only its components are unpacked.
        is_directory = (checkpoint / "manifest.json").exists()
        if is_directory and (file := damaged_file(checkpoint)):
            raise ValueError(
                f"the checkpoint is damaged: {file} is missing, or is not as it was saved. Nothing "
                "was loaded. Use an earlier checkpoint."
            )
        states, hooks = _read(path / _HOOKS_FILE), self._hooks()
        for name in sorted(hooks.keys() & states.keys()):
            hooks[name]._check_state(states[name])  # noqa: SLF001
        for saved in path.parent.glob(f"*/{_UNSAVED_FILE}"):  # formats 1 and 2 have none
            unsaved_state.check(read_facts(self._trainer), _read(saved))


class _LastComponent:
    """Saves what TorchRL leaves out, and then the checksums of all files.

    Attributes:
        ignored_error: What the first component raised in a load that went on all the same.
        has_old_episodes: Whether a load has left episodes under way that nobody will go on with.
    """

    def __init__(self, trainer: Trainer, first: _FirstComponent) -> None:
        self._trainer, self._first = trainer, first
        self.ignored_error: Exception | None = None
        self.has_old_episodes = False

    def dump(self, path: Path) -> None:
        torch.save(unsaved_state.gather(read_facts(self._trainer)), path / _UNSAVED_FILE)
        components = path.parent
        checksums = {
            file.relative_to(components).as_posix(): _checksum(file)
            for file in components.rglob("*")
            if file.is_file()
        }
        (path / _CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=0, sort_keys=True))

    def load(self, path: Path) -> None:
        self.ignored_error = self._first.error
        self.has_old_episodes = True
        for saved in path.glob(_UNSAVED_FILE):  # formats 1 and 2 have none
            unsaved_state.restore(read_facts(self._trainer), _read(saved))

    def end_old_episodes(self) -> None:
        if self.has_old_episodes:
            self.has_old_episodes = False
            unsaved_state.start_new_episodes(read_facts(self._trainer))


def _checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
