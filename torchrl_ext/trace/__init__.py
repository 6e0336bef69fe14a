"""Record the tensor operations of a call once, and replay them without its Python. It knows no RL.

``make_fx`` cannot follow a branch on a tensor, which TorchRL's PPO losses have, and
``torch.compile`` takes longer to start than a small run takes. Hence this package. Its entry point
is :class:`~torchrl_ext.trace.traced.Traced`.

How a call is traced
--------------------
1. ``reachable`` finds all the Python state that the call can read, and ``state`` watches it.
2. ``calls`` makes the call while ``recorder`` puts the operations that reach torch's dispatcher
   into a ``record``, which takes some milliseconds. ``escapes`` makes sure that no tensor is read
   unseen. ``recurrent`` records a recurrent layer as one step that calls Python (``fallbacks``),
   since its shapes depend on where episodes start.
3. ``plan`` drops the steps that are not needed and gives the others fixed memory. ``binding`` finds
   each step's quickest call, and ``tape`` keeps that only if it gives the operator's own numbers
   (``trial``). The whole tape then has to repeat the recorded call.
4. On a GPU, the tape is captured as CUDA graphs. On the CPU, ``native`` compiles it after 128
   replays, a large update after 16, and one with a convolution at once. That takes under a second
   and about 70 MB.
5. ``checks`` compares some replays with the eager call, in case something escapes the watch. If
   the tape may be no quicker than that call, ``race`` times both.

An error, a warning or a difference at any stage means the next plainer way: machine code, then the
tape replayed by torch, and then the eager call. One warning says so.

Exactness
---------
A traced policy or transform gives torch's results bit for bit, if its inputs are contiguous: a tape
works on contiguous copies. In a compiled update, sums, matrix products, convolutions and functions
such as ``exp`` may round differently in the last digits. No result depends on the clock.

What happens on a change
------------------------
- Weights, buffers, the learning rate and random draws are read or drawn anew by each replay.
- Each shape of the inputs gets its own tape. The first four get one when they come a second time.
  Later ones get one when they have come six times, as long as tracing saves time.
- If watched Python state, a mode such as ``eval()``, or the memory or strides of a weight change,
  the call is recorded again.
- If an ``if`` on a tensor goes another way, the replay is undone. Up to four paths get a tape each.
- If ``tensor.item()`` gives another number, the replay is undone, and the call runs eagerly.

When a call runs eagerly
------------------------
- It can read state that cannot be watched: a ``functools.cache``, a lock, a shared value, a file or
  the clock. ``VecNorm`` has a lock, and ``VecNormV2`` needs none.
- It draws random numbers outside torch's global generator, or makes or seeds a generator.
- A tensor's numbers leave torch's operators, as in ``tolist()``, ``numpy()`` and
  ``torch.tensor([done])``.
- A shape depends on the data, as with boolean indexing, or a tensor is sparse or complex.
- It changes an input in place that is not contiguous, or shares its memory with another.
- It has a forward or gradient hook of the user's, or runs under autocast or anomaly detection.
- A part of it is compiled with ``torch.compile``, or is control flow such as ``torch.cond``.
- Its Python state changes every 40 calls or more often, which is too soon to repay a recording, or
  the sizes of its inputs hardly ever come again.
- A recurrent layer with dropout, two directions or a projection gets sequences within which
  episodes start.
- It has over 256 MB of intermediate values, at which size the overhead no longer matters.
- It has large tensors, or large arrays to watch, and replays are timed a tenth slower.
"""
