"""Where trajectories begin and end: in a rollout (``boundaries``), and in a replay buffer.

``sampler`` has ``TrajectorySampler``, which reads a storage through ``flags`` and cuts it into
segments with ``pieces``. Pickles hold the names of those three modules, so they cannot change.
"""
