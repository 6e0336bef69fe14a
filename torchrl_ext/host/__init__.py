"""The only package that touches private names of TorchRL, TensorDict, torch and Python.

``tests/test_host.py`` and ``tests/host`` pin each one by its behaviour, so an upgrade fails there.
"""
