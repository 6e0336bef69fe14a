"""Streams and graph capture, with the ways in which CUDA's go wrong."""

import contextlib
import threading

import torch

from tests.devices.stand_in import state

_thread = threading.local()
underway = None
"""The graph that is being captured."""
generator_is_held = False
"""As before torch 2.14, a capture that fails leaves the generator unfit for ordinary use."""


class Stream:
    """The device plays a machine's second GPU, so a stream that is not told of it is elsewhere."""

    def __init__(self, device=None):
        self.is_here = device is not None

    def wait_stream(self, other):
        pass


DEFAULT = Stream("here")


def current_stream(device=None):
    return getattr(_thread, "stream", DEFAULT)


@contextlib.contextmanager
def select(stream):
    before, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


def capturing():
    """The graph that this thread's kernels go into, if any."""
    ours = underway is not None and underway.stream is current_stream()
    return underway if ours and underway.stream.is_here else None


def synchronize(device=None):
    state.note_sync()
    if underway is not None:  # whichever thread it is in
        underway.spoil("waiting for the whole device")


def wait(op):
    """Stand for an operation after which the host waits for its own stream."""
    state.note_sync()
    if capturing() or (underway is not None and underway.mode == "global"):
        underway.spoil(op)


def plan(op):
    """cuDNN tries algorithms out when a thread first needs one, and waits for their timings."""
    plans = vars(_thread).setdefault("plans", set())
    if op not in plans and capturing():
        underway.spoil(f"planning {op}")
    plans.add(op)


class Graph:
    def __init__(self):
        self.reset()

    def reset(self):
        self.kernels, self.is_spoilt, self.is_ready = [], False, False

    def capture_begin(self, capture_error_mode="global"):
        global underway, generator_is_held
        if current_stream() is DEFAULT or underway is not None:
            raise RuntimeError("graphs must be captured on a stream of their own")
        self.stream, self.mode = current_stream(), capture_error_mode
        underway, generator_is_held = self, True

    def capture_end(self):
        global underway, generator_is_held
        if underway is not self or current_stream() is not self.stream:
            raise RuntimeError("a capture must end on the stream that it began on")
        underway = None
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.is_ready, generator_is_held = True, False

    def spoil(self, cause):
        self.is_spoilt = True
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")

    def replay(self):
        if not self.is_ready:
            raise RuntimeError("replay without a preceding successful capture")
        with torch.inference_mode():  # a launch is beneath autograd, and all its checks
            for kernel in self.kernels:
                kernel()
