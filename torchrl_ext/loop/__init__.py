"""What hooks know about a trainer, and how they say what they want to change.

``facts`` describes a trainer once. From that, each hook makes a plan (``plans``), which is a list
of ``edits``. The other files tell what the trainer's ops, estimators and buffer are.
"""
