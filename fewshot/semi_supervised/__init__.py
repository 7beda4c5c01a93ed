"""Uses of unlabelled text: nearest neighbours, label propagation, smoothing and transduction."""
