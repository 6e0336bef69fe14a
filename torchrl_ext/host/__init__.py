"""The only package that touches private names of TorchRL, TensorDict, torch and Python.

The tests in ``tests/host`` pin each one by its behaviour, so that an upgrade fails there.
"""
