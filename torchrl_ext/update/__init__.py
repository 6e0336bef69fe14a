"""Make gradient steps with less Python overhead.

``hook`` and ``update`` hold the two public entry points, for a trainer and for a hand-written loop.
Both use a ``TracedUpdate``, which replays the loss and its backward pass from a tape, and steps
Adam with the fused kernel (``optimizer``). In a trainer, ``stepper`` makes the updates unless
``fallbacks`` finds a reason not to, and ``direct`` stores and samples without the buffer's code.
"""
