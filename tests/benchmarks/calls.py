"""Each command and each `Classifier` call that has no peer, on small and large inputs, short and long texts."""

import gzip
import json
import time
from itertools import cycle, islice

from tests.benchmarks import commands
from tests.benchmarks.rows import read_rows


def _write_rows(file, texts, labels):
    with gzip.open(file, "wt", 1) as lines:
        lines.writelines(
            json.dumps({"text": text, "label": label}) + "\n" for text, label in zip(texts, labels, strict=False)
        )
    return file


def _time_call(call, *arguments, **options):
    start_time = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start_time


def time_classifier_calls(data, scratch):
    from fewshot import Classifier

    texts, labels = read_rows(data / "all_class" / "clinc150" / "train_5.jsonl.gz")
    reviews = read_rows(data / "episodic" / "amazon" / "full.jsonl.gz")[0][::120]
    classifier = Classifier(steps=0).fit(texts[:10], labels[:10])
    yield "`fit`, `steps=0`, 150 classes", _time_call(classifier.fit, texts, labels)
    yield "`add_class` to 150", _time_call(classifier.add_class, "lost parcel")
    yield "`add_examples`, 5 to 150 classes", _time_call(classifier.add_examples, reviews[:5], ["review"] * 5)
    yield "`remove_class`", _time_call(classifier.remove_class, "review")
    yield f"`predict`, {len(reviews)} reviews, limit 128", _time_call(classifier.predict, reviews)
    yield "`save`", _time_call(classifier.save, scratch / "saved")
    yield "`load`", _time_call(Classifier.load, scratch / "saved")


def time_commands(data, scratch):
    """Uses Liu57, on which no setting was tuned."""
    texts, labels = read_rows(data / "episodic" / "liu57" / "full.jsonl.gz")
    small_file = _write_rows(scratch / "few.jsonl.gz", texts[::100], labels[::100])
    large_file = _write_rows(scratch / "many.jsonl.gz", texts[::2][:10_000], labels[::2])
    huge_file = _write_rows(
        scratch / "huge.jsonl.gz",
        (f"{text} {index}" for index, text in enumerate(islice(cycle(texts), 10**6))),
        cycle(labels),
    )
    one_row_file, model = _write_rows(scratch / "one.jsonl.gz", texts[:1], labels), scratch / "classifier"
    for name, arguments in {
        "`stage`, 1,000,000 rows": ["stage", huge_file, "--out", scratch / "staged"],
        "`fit --steps 0`, 10,000 rows": ["fit", "--examples", large_file, "--steps", 0, "--out", scratch / "large"],
        "`fit --steps 0`, 255 rows": ["fit", "--examples", small_file, "--steps", 0, "--out", model],
        "`predict`, 1 row": ["predict", "--model", model, "--input", one_row_file],
        "`predict`, 10,000 rows": ["predict", "--model", model, "--input", large_file, "--out", scratch / "out.csv"],
        "`evaluate`, 255 rows": ["evaluate", "--model", model, "--data", small_file],
        "`export`": ["export", "--model", model, "--out", scratch / "onnx"],
    }.items():
        yield name, *commands.time_command(*arguments)
