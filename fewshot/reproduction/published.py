"""The papers' reported accuracies and evaluation protocol."""

INTENTS = ("banking77", "hwu64", "liu57", "clinc150")
DOCUMENTS = ("huffpost", "amazon", "reuters", "20news")

# 5-way accuracy in percent, by shots. SELP's is the mean of the numbered partitions; PGCA's is on one of its own.
ACCURACY: dict[str, dict[str, dict[int, float]]] = {
    "selp": {
        "huffpost": {1: 66.1, 5: 73.0},
        "amazon": {1: 80.4, 5: 87.9},
        "reuters": {1: 91.3, 5: 95.6},
        "20news": {1: 77.5, 5: 85.2},
        "banking77": {1: 92.1, 5: 96.5},
        "hwu64": {1: 89.8, 5: 93.9},
        "liu57": {1: 91.7, 5: 94.9},
        "clinc150": {1: 98.2, 5: 99.1},
    },
    "pgca": {
        "huffpost": {1: 72.1, 5: 76.1},
        "amazon": {1: 80.4, 5: 87.7},
        "reuters": {1: 95.2, 5: 97.3},
        "20news": {1: 88.1, 5: 92.5},
    },
}
LENGTH_LIMITS = {
    "selp": dict.fromkeys(INTENTS, 16) | {"huffpost": 16, "amazon": 160, "reuters": 220, "20news": 260},
    "pgca": dict.fromkeys(DOCUMENTS, 300) | {"huffpost": 50},
}


def get_protocol(name: str) -> dict[str, int]:
    """Return the papers' evaluation settings for the dataset `name`."""
    return {"episodes": 1000, "queries": 25} if name in DOCUMENTS else {"episodes": 600, "queries": 5}
