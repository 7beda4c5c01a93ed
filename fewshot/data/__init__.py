"""Staged datasets, their class partitions, and episode sampling."""
