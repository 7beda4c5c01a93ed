"""Measures the classifier's estimate, long texts and scope: python -m tests.benchmarks.reliability GROUP DATA."""

import argparse
import json
import logging
import resource
from pathlib import Path

import numpy as np

from fewshot import Classifier
from tests.benchmarks.rows import read_rows

COVERAGE_SETS = [
    "mpqa",
    "disaster_tweets",
    "sni_sms_spam",
    "politeness",
    "tweeteval_sentiment",
    "sni_emocontext",
    "ask_ubuntu",
    "sni_yahoo_topics",
]
COPY_PATTERNS = ["{}.", "Hi, {} thanks"]
MAX_TEST_TEXTS = 400


def draw_examples(texts, labels, counts, seed, max_test_texts=MAX_TEST_TEXTS):
    """Return `counts` examples of each class, and other texts in the same class distribution."""
    generator, labels = np.random.default_rng(seed), np.array(labels)
    members = {label: generator.permutation(np.flatnonzero(labels == label)) for label in counts}
    test_ratio = min(
        max_test_texts / sum(counts.values()), *(len(members[label]) / counts[label] - 1 for label in counts)
    )
    train = [row for label, count in counts.items() for row in members[label][:count]]
    test = [row for label, count in counts.items() for row in members[label][count : count + int(test_ratio * count)]]
    return [([texts[row] for row in rows], labels[rows].tolist()) for rows in (train, test)]


def get_example_counts(labels, count):
    classes, sizes = np.unique(labels, return_counts=True)
    return dict.fromkeys(classes[sizes >= 4 * count].tolist(), count)


def measure_coverage(options):
    classifier, results = Classifier(steps=options.steps), {False: [], True: []}
    for name in options.sets or COVERAGE_SETS:
        all_texts, all_labels = read_rows(options.data / "mixture" / "valid" / f"{name}.jsonl.gz")
        for seed in range(options.draws):
            (texts, labels), test = draw_examples(all_texts, all_labels, get_example_counts(all_labels, 5), seed)
            copies = [COPY_PATTERNS[seed % 2].format(text) for text in texts]
            for has_copies in results:
                report = classifier.fit(texts + copies * has_copies, labels * (1 + has_copies)).report_
                accuracy, (low, high) = classifier.score(*test), report.interval
                results[has_copies].append((low <= accuracy <= high, report.accuracy - accuracy, (high - low) / 2))
                print(
                    f"{name} {seed} {has_copies}: {report.accuracy:.2f} in [{low:.2f}, {high:.2f}], real {accuracy:.2f}"
                )
    for has_copies, rows in results.items():
        coverage, bias, margin = np.mean(rows, 0)
        print(f"Near-duplicates {has_copies}: {coverage:.1%} of {len(rows)}, bias {bias:+.3f}, margin {margin:.3f}")


def measure_long_texts(options):
    for name in options.sets or ["amazon", "20news"]:
        directory = options.data / "episodic" / name
        texts, labels = read_rows(directory / "full.jsonl.gz")
        counts = dict.fromkeys(json.loads((directory / "splits.json").read_text())["01"]["test"], 5)
        draws = [draw_examples(texts, labels, counts, seed) for seed in range(options.draws)]
        for max_length in (128, None):
            classifier = Classifier(steps=options.steps, max_length=max_length)
            accuracies = [classifier.fit(*train).score(*test) for train, test in draws]
            print(
                f"{name}, {len(counts)} classes, max_length={max_length}: {np.mean(accuracies):.1%}",
                np.round(accuracies, 3),
            )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


def measure_scope(options):
    def read_part(name, part):
        return read_rows(options.data / "all_class" / name / f"{part}.jsonl.gz")

    classifier, unrelated = Classifier(steps=options.steps), read_part("clinc150", f"out_of_scope_{options.on}")[0]
    texts, labels = read_part("clinc150", options.on)
    classifier.fit([], [], descriptions={label: label.replace("_", " ") for label in labels})
    kept, flagged = classifier.in_scope(texts).mean(), 1 - classifier.in_scope(unrelated).mean()
    print(f"CLINC150 names: {kept:.1%} kept, {flagged:.1%} flagged")
    (texts, labels), test = read_part("banking77", "train_5"), read_part("banking77", options.on)
    for others in ([], unrelated[:50]):
        predictions = classifier.fit(texts + others, labels + ["other"] * len(others)).classify(unrelated[50:])
        flagged = np.mean(
            [
                (not prediction.in_scope, not prediction.in_scope or prediction.label == "other")
                for prediction in predictions
            ],
            0,
        )
        print(
            f"Banking77 with {len(others)} `other`: {classifier.in_scope(test[0]).mean():.1%} kept, "
            f"{flagged[0]:.1%} flagged, {flagged[1]:.1%} flagged or `other`"
        )


def measure_rare_classes(options):
    classifier, rows = Classifier(steps=options.steps), []
    for seed in range(options.draws):
        texts, labels = read_rows(options.data / "episodic" / "huffpost" / "full.jsonl.gz")
        train, (test_texts, test_labels) = draw_examples(texts, labels, {"POLITICS": 475, "BUSINESS": 25}, seed)
        predictions = zip(classifier.fit(*train).classify(test_texts), test_labels, strict=True)
        rows += [
            (prediction.confidence, prediction.label == label)
            for prediction, label in predictions
            if prediction.label == "BUSINESS"
        ]
    print("{} BUSINESS predictions: confidence {:.2f}, precision {:.2f}".format(len(rows), *np.mean(rows, 0)))
    texts, labels = read_rows(options.data / "episodic" / "banking77" / "full.jsonl.gz")
    test = read_rows(options.data / "all_class" / "banking77" / f"{options.on}.jsonl.gz")
    test_set = set(test[0])
    texts, labels = zip(*(row for row in zip(texts, labels, strict=True) if row[0] not in test_set), strict=True)
    classes, sizes = np.unique(labels, return_counts=True)
    counts = {label: 100 if rank < 10 else 3 for rank, label in enumerate(classes[np.argsort(-sizes)].tolist())}
    classifier.fit(*draw_examples(texts, labels, counts, 0)[0])
    print(
        f"Banking77, 10 classes of 100 and 67 of 3: {classifier.score(*test):.1%} on balanced texts",
        classifier.report_,
        sep="\n",
    )


def main():
    groups = {
        "coverage": measure_coverage,
        "long": measure_long_texts,
        "scope": measure_scope,
        "rare": measure_rare_classes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=groups)
    parser.add_argument("data", type=Path, help="holds episodic/, all_class/ and mixture/")
    parser.add_argument("--steps", type=int, help="of fine-tuning; by default the default fit's")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--on", choices=("valid", "test"), default="test")
    options = parser.parse_args()
    logging.disable()
    groups[options.group](options)


if __name__ == "__main__":
    main()
