"""Advantages and value targets: the scan, the estimator and the hooks that run it."""
