"""Workarounds for TorchRL's own faults, one a file.

Each file says which fault it works around, and has a test in ``tests/fixes`` that fails once
TorchRL has fixed it. The file can then be deleted. A plan that puts a workaround in force has a
sentence about it in ``Plan.fixes``, which ``explain`` prints.
"""
