"""Collect rollouts with less Python overhead.

There are two collectors. ``FastCollectHook`` speeds up a stock ``Collector`` on a TorchRL
environment (``hook``, ``engine``, ``layers``, ``simulators``). ``VectorCollector`` steps a
Gymnasium vector environment (``collector``, ``vector_env``, ``actor``). Both pass steps around as
flat dictionaries of arrays (``arrays``), call the policy as a ``TracedFunction``, and write the
steps to a ``RolloutBuffer``.
"""
