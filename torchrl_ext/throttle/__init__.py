"""How often an off-policy learner updates, and how often its target network follows.

The trainer's own loop makes the updates. The hooks only count, and tell it how many are due:

* ``hooks`` has the two public hooks, and ``pacing_hook`` their saved state.
* ``schedule`` says how many updates are due, and ``counters`` how many were made.
* ``pacer`` and ``throttle`` are the ops of one rollout and one update. Start reading there.
* ``plan`` puts those ops into a trainer, or refuses it.
* ``counting`` and ``units`` find the transitions and the episode ends in a rollout.
* ``distributed`` is for collection in the background, and for Ray.
"""
