"""The training loop, its step and its checkpoints. Nothing here imports Ray."""
