"""SELP (Liang et al. 2024): prompted label names calibrate the class prototypes."""
