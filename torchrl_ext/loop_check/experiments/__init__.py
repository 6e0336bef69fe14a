"""The experiments on a record, in a file for each subject. ``../stages.py`` says what one is.

A file first declares its faults, and then has its experiments, each above its helpers. An
experiment's docstring says what it does, what it expects, and what a failure means. A new file must
be imported in ``../report.py``.

A false alarm costs more than a miss. So an experiment first rules out, with ``applies_if``, every
sound program that could look like the fault, and its thresholds leave wide margins.
"""
