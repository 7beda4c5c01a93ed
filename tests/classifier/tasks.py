"""Small model-written tasks, and meta-trained models with every kind of part."""

import json
from collections import Counter
from pathlib import Path

import torch

from fewshot.config.loading import build_method_config
from fewshot.encoders.loading import load_pretrained
from fewshot.methods.registry import build_method
from fewshot.model import Model
from fewshot.storage import parse_uri

BANKING = {
    "card_arrival": [
        "When will my new card arrive?",
        "My card has not come in the post yet",
        "How long does card delivery take?",
        "Still waiting for the card you sent",
        "Can I track the card that was mailed to me?",
    ],
    "exchange_rate": [
        "What is the exchange rate for euros?",
        "How do you set your currency rates?",
        "The rate for dollars looks wrong",
        "Which conversion rate do I get abroad?",
        "Is the exchange rate the same at weekends?",
    ],
    "forgotten_pin": [
        "I forgot my PIN",
        "How do I reset my PIN code?",
        "I cannot remember the PIN for my card",
        "Where can I see my PIN?",
        "Please send me a new PIN number",
    ],
}
BANKING_ROWS = (
    [text for texts in BANKING.values() for text in texts],
    [label for label in BANKING for _ in BANKING[label]],
)


def read_labelled_rows(path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [row["text"] for row in rows], [row["label"] for row in rows]


def split_by_shots(texts, labels, shots):
    """Return the first `shots` rows of each class, and the remaining rows."""
    counts, parts = Counter(), (([], []), ([], []))
    for text, label in zip(texts, labels, strict=True):
        counts[label] += 1
        parts[counts[label] > shots][0].append(text)
        parts[counts[label] > shots][1].append(label)
    return parts


def write_rows(path, texts, labels):
    rows = ({"text": text, "label": label} for text, label in zip(texts, labels, strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_model(directory, encoder, method, **overrides):
    torch.manual_seed(0)
    backbone = load_pretrained(encoder, cloze=method == "pgca")
    model = build_method(build_method_config({"method": method, "max_length": 40, **overrides}), backbone)
    if method == "pgca":
        model.template.words.data += 0.1 * torch.randn_like(model.template.words)  # as if learnt
    Model(model.eval()).save(parse_uri(directory))
    return directory


def flatten_weights(classifier):
    return torch.cat([weight.detach().flatten().cpu() for weight in classifier.get_state().model.method.parameters()])
