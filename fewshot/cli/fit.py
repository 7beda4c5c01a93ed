"""`fewshot fit`."""

import argparse
from dataclasses import replace

from fewshot.cli.flags import add_settings
from fewshot.config.classifier import ClassifierConfig, FitOptions
from fewshot.config.loading import load_overrides, validate_setting_names
from fewshot.config.schema import validate_config
from fewshot.errors import UserError
from fewshot.outputs import resolve_output

_FIELDS = FitOptions.model_fields | ClassifierConfig.model_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, _FIELDS)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags override it.")


def run(arguments: argparse.Namespace) -> None:
    overrides = load_overrides(arguments.config, {name: getattr(arguments, name, None) for name in _FIELDS})
    validate_setting_names(overrides, _FIELDS)
    options, config = validate_config(FitOptions, overrides), validate_config(ClassifierConfig, overrides)
    if not options.examples:
        raise UserError("--examples is missing. Pass a file with a column of texts and a column of labels.")
    out = resolve_output(options.out)
    from fewshot.classifier.example_files import read_examples
    from fewshot.data.texts import read_unlabelled

    unlabelled = read_unlabelled(options.unlabelled, options.text_column, options.encoding) or None
    examples = read_examples(options)
    from fewshot.classifier.estimator import Classifier
    from fewshot.classifier.serialization import open_classifier_writer, validate_replacement, write_classifier

    with open_classifier_writer(out) as writer:
        if not options.overwrite:
            validate_replacement(out, examples.descriptions, examples.texts)
        classifier = Classifier(options.model, **config.model_dump())
        classifier.fit(examples.texts, examples.labels, descriptions=examples.descriptions, unlabelled=unlabelled)
        write_classifier(
            writer, replace(classifier.get_state(), text_columns=options.text_column), config.in_scope_rate
        )
    print(classifier.report_.format_text(examples.format_position))
    print(f"Classifier: {out}")
