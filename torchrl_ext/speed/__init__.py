"""Opt-in speed: the same data and the same updates, with less overhead."""
