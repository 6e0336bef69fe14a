"""Find faults in a training loop from its first updates, and compare a loss with another.

``LoopCheckHook`` (``hook.py``) works in three steps:

1. A watcher (``watcher.py``) passes the loop's rollouts, minibatches and optimizer steps to one
   ``Record`` (``record.py``).
2. Once that holds enough, ``run_check.py`` has the ``Report`` (``report.py``) run every
   experiment on it. ``stages.py`` says what an experiment is, and ``experiments/`` has them.
3. An experiment either redoes a stage from the recorded rows (``rows.py``), or changes one thing
   in a copy of the loss (``probe.py``) or of the policy (``policy_copy.py``) and sees what moves.

``check_loss`` (``check_loss.py``, ``loss_*.py``) needs no run. It compares two losses' gradients.
"""
