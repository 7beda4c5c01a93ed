"""PGCA (Applied Sciences 13, 9093): a cloze prompt, a GCN and adversarial meta-learning."""
