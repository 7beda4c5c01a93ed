"""The few-shot methods. Each package has a `config`, which must not import PyTorch, and a `model`."""
