"""Save the episodes that are under way, and go on with them, in every process of a collector.

In each process, the *parts* are the collector, if it runs there, and every wrapper and simulator
beneath it. Their state comes back in three ways:

- a simulator plays its episode again (``replay``);
- wrappers, transforms and the user's policy modules get their attributes back (``attributes``);
- whatever else follows episodes, such as a collector or a recorder, is a ``Resumable``.

The second works with new episodes too. The keys of a process's state are in users' saves.
"""

import os
import pickle
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from gymnasium import Env, Wrapper
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from torch import Tensor
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import Collector
from torchrl.envs import SerialEnv, TransformedEnv

from torchrl_ext.common.interceptors import Interceptors, intercepted_by
from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.saving import Resumable, fill
from torchrl_ext.host.collectors import CollectorProgress, LocalCollector
from torchrl_ext.host.environments import GENERATOR, last_step, wrapped_by
from torchrl_ext.host.workers import deal_to_processes, has_workers, in_each_process
from torchrl_ext.loop.facts import Facts
from torchrl_ext.resume.attributes import LIBRARIES, Attributes, attributes_of, restore_attributes
from torchrl_ext.resume.replay import Replay

# The attributes of these hold all their state. CartPoleVectorEnv never resets all its carts.
_STATE_IN_ATTRIBUTES = (Wrapper, VectorWrapper, SyncVectorEnv, CartPoleVectorEnv)


def fallback_reason(facts: Facts, replay: bool | None) -> str | None:
    """Say why a resumed run will start new episodes, if that is known beforehand.

    ``replay`` is the hook's argument. The workers must be idle.
    """
    if replay is False:
        return "the hook has replay=False"
    if facts.lags:
        return "collection is asynchronous"
    if getattr(facts.collector, "trajs_per_batch", None):
        return "the collector holds unfinished trajectories back, for trajs_per_batch"
    reasons = in_each_process(facts.collector, partial(_reason_in_a_process, bool(replay)))
    return next(filter(None, reasons), None)


def _reason_in_a_process(replay: bool, parts: Sequence[object]) -> str | None:
    for part in parts:
        name = type(part).__name__
        if _is_simulator(part):
            if not (replay or is_library_code(type(part), LIBRARIES)):
                return (
                    f"a replay would really step {name}, which is not one of Gymnasium's or ALE's "
                    "simulators. If that does no harm, give ResumeHook replay=True"
                )
        elif isinstance(part, AsyncVectorEnv) and _waits_to_reset(part, parts[0]):
            return "the workers of this AsyncVectorEnv keep to themselves whether a reset is due"
        elif not (_passes_steps_on(part) or has_workers(part)):
            return f"{name} gives no way to a Gymnasium simulator"
    return None


def _is_simulator(part: object) -> bool:
    """Whether it is a single Gymnasium environment, and no wrapper."""
    return isinstance(part, Env) and not isinstance(part, Wrapper)


def _passes_steps_on(part: object) -> bool:
    known = (*_STATE_IN_ATTRIBUTES, SerialEnv, Collector, LocalCollector)
    return isinstance(part, known) or wrapped_by(part) is not None


def _waits_to_reset(env: AsyncVectorEnv, collector: object) -> bool:
    """A ``VectorCollector`` resets at once, if it can reach the workers by shared memory."""
    resets_at_once = vars(collector).get("env") is env and env.shared_memory
    return env.autoreset_mode is AutoresetMode.NEXT_STEP and not resets_at_once


def record(facts: Facts, interceptors: Interceptors) -> None:
    """Give every simulator a ``Replay``. Closing ``interceptors`` ends those in this process."""
    in_each_process(facts.collector, partial(_record, interceptors))


def _record(interceptors: Interceptors, parts: Sequence[object]) -> None:
    for simulator in filter(_is_simulator, parts):
        Replay(simulator, interceptors)  # type: ignore[arg-type]


def shield_workers(facts: Facts) -> None:
    """Have workers ignore Ctrl-C, which reaches all processes, since the save needs them alive."""
    in_each_process(facts.collector, partial(_ignore_ctrl_c, os.getpid()))


def _ignore_ctrl_c(main_process: int, parts: Sequence[object]) -> None:
    if os.getpid() != main_process:
        with suppress(ValueError):  # an actor of Ray's may be called outside its main thread
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def save_episodes(facts: Facts, whole: bool) -> list[bytes]:
    """Return each process's pickled state. Unless ``whole``, only what new episodes can use."""
    return in_each_process(facts.collector, partial(_save, whole))


def restore_episodes(facts: Facts, states: Sequence[bytes], whole: bool) -> None:
    """Restore what :func:`save_episodes` gave. After an error, the environments need a reset."""
    deal_to_processes(facts.collector, partial(_restore, whole), states)


def _save(whole: bool, parts: Sequence[object]) -> bytes:
    holders = list(_holders(parts))
    followers = _resumables(parts) if whole else ()
    state = {
        "layout": _class_names(holders),
        "attributes": [_saved_attributes(holder) for holder in holders],
        "last_steps": [_copy_of_last_step(part) for part in parts],
        "global": GlobalRNGState().state_dict(),
        "progress": [(type(follower).__name__, follower.progress()) for follower in followers],
    }
    return pickle.dumps(state, protocol=5)


def _copy_of_last_step(part: object) -> dict[str, Tensor]:
    return {key: tensor.clone() for key, tensor in last_step(part).items()}


def _restore(whole: bool, parts: Sequence[object], saved: bytes) -> None:
    state, holders = pickle.loads(saved), list(_holders(parts))
    if state["layout"] != _class_names(holders):
        raise ValueError("its environments or its policy were made of other parts")
    try:
        if whole:
            _go_on(list(_resumables(parts)), state["progress"])
    finally:  # a replay draws random numbers
        for holder, attributes in zip(holders, state["attributes"], strict=True):
            restore_attributes(holder, attributes)
        for part, tensors in zip(parts, state["last_steps"], strict=True):
            fill(last_step(part), tensors)
        GlobalRNGState().load_state_dict(state["global"])


def _go_on(resumables: Sequence[Resumable], saved: Sequence[tuple[str, dict]]) -> None:
    if _class_names(resumables) != [name for name, _ in saved]:
        raise ValueError("it was saved with other hooks, or another replay setting")
    for resumable, (_, progress) in zip(resumables, saved, strict=True):
        resumable.go_on(progress)


def _saved_attributes(holder: object) -> Attributes:
    """A simulator gets the rest of its state from its replay."""
    return attributes_of(holder, [GENERATOR] if _is_simulator(holder) else ())


def _holders(parts: Sequence[object]) -> Iterator[object]:
    """The objects whose attributes are saved."""
    for part in parts:
        if isinstance(part, (Env, *_STATE_IN_ATTRIBUTES)):
            yield part
        elif isinstance(part, TransformedEnv):
            yield from modules_of(part.transform)
    # The libraries' own policy modules keep their state in the rollout or in their state_dict.
    policy = modules_of(vars(parts[0]).get("policy"))
    yield from (module for module in policy if not is_library_code(type(module)))


def _class_names(objects: Sequence[object]) -> list[str]:
    return [type(value).__name__ for value in objects]


def _resumables(parts: Sequence[object]) -> Iterator[Resumable]:
    """The collector, and the replays and recorders of episode returns that watch its parts."""
    for part in parts:
        if isinstance(part, Collector):
            yield CollectorProgress(part)
        for candidate in (part, *intercepted_by(part, "step")):
            if isinstance(candidate, Resumable):
                yield candidate
