"""Catch the bugs that do not crash."""
