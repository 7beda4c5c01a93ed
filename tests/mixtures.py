"""A small mixture of synthetic datasets."""

import json

from tests.tiny import write_topics

OVERRIDES = {"data": "train", "valid_data": "valid", "shots": 2}
CLASS_RANGES = {
    "train/pair": (0, 2),
    "train/medium": (2, 6),
    "train/wide": (6, 14),
    "valid/held_out": (14, 18),
    "valid/small": (16, 18),
}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))


def write_mixture(directory):
    """Divide the classes of `write_topics` among the files of `train/` and `valid/` in `directory`."""
    write_topics(path := directory / "topics.jsonl")
    rows = list(map(json.loads, path.read_text().splitlines()))
    labels = sorted({row["label"] for row in rows})
    for name, (start, end) in CLASS_RANGES.items():
        selected = [(row["text"], row["label"]) for row in rows if row["label"] in labels[start:end]]
        write_rows(directory / f"{name}.jsonl", selected)
