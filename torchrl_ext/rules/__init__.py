"""The static rules: faults that a trainer's setup shows before it runs.

``explain``, the hooks and the loop check all read this one table, and so always agree.

- ``rule`` says what a rule is, and ``table`` goes through them all.
- ``forecast`` works out the loop that a trainer will run, which is what a rule is given. It builds
  on ``minibatches``, ``target_timing``, ``setup`` and ``parts``.
- ``objects`` and ``policy_faults`` inspect a user's objects, for the two checks as well.
- ``hook`` is the base of the hooks that enforce rules.
- Each other module holds the rules of one topic.

To add a rule, write one function under ``@rule`` in the module of its topic, add a trainer that
breaks it to ``tests/rules/broken.py``, and run ``docs/list_findings.py``.
"""
