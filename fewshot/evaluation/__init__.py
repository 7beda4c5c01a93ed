"""Episodic accuracy, classification metrics and plots."""
