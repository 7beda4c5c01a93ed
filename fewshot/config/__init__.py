"""The schema of every setting, and the one resolver."""
