"""The parts of ``compare.py``: what to run (``variants``), running it, and the ``report``."""
