"""Input size limits. Each is well above real data, so exceeding one indicates a wrong file or column."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_LABEL_CHARACTERS = 1_000
MAX_CLASSES = 100_000
MAX_UNLABELLED_TEXTS = 1_000_000
