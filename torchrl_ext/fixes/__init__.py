"""Workarounds for faults of TorchRL itself, one a file. ``explain`` lists those in force."""
