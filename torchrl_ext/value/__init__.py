"""Advantages and value targets, from the recursion up to the hooks that say when it runs.

- ``scan`` and ``normalize`` are functions of tensors.
- ``signals``, ``critic`` and ``settings`` read their inputs from a rollout. ``FastGAE`` joins them.
- ``estimate`` runs any estimator safely, and ``choose_estimator`` decides which one.
- ``rollout_advantages`` and ``minibatch_advantages`` are the ops that call it in a trainer.
  ``store`` and ``segments`` make the minibatches, and ``plan`` puts all these ops in place.
"""
