"""The likelihood ratio of on-policy losses: check that it starts at 1, and limit its drift.

``scoring`` computes the ratio as a loss would. ``log_probs`` judges it, with the tolerance from
``rounding``, and ``causes`` explains a wrong one. In a running loop, ``ratio_watch`` adds what
``collected`` has kept of each rollout. The hooks are in ``ratio_check`` and ``target_kl``.
"""
