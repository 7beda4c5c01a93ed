"""`fewshot evaluate`: scores a classifier on labelled rows, and anything else on episodes."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from fewshot.config.schema import VALID_ROWS, DataConfig, EvaluateOptions, EvaluationConfig, format_flag
from fewshot.data.mixture_loading import find_datasets, open_member
from fewshot.data.staging import is_staged
from fewshot.data.texts import read_unlabelled
from fewshot.errors import UserError
from fewshot.methods.registry import import_method
from fewshot.storage import Uri, parse_uri
from fewshot.storage.artifacts import MANIFEST_FILE, get_artifact_format
from fewshot.tables.columns import ColumnSpec
from fewshot.tables.reading import read_source_rows
from fewshot.tables.sources import find_sources, list_entries

_EPISODIC_KEYS = {"unlabelled", "splits", "label_names", "transductive", "head", *EvaluationConfig.model_fields}


def _evaluate_classifier(uri: Uri, data: DataConfig, options: EvaluateOptions) -> dict[str, Any]:
    if not data.data:
        raise UserError("--data is missing. Pass a labelled file to score the classifier on.")
    sources = find_sources(data.data, "test")
    from fewshot.classifier.estimator import Classifier
    from fewshot.evaluation.classification import evaluate_classifier

    classifier = Classifier.load(uri, device=options.device, precision=options.precision, prompt=options.prompt)
    state = classifier.get_state()
    has_class_ids = all(type(label) is int for label in state.examples.classes)
    column_spec = state.get_column_spec(data.text_column, data.encoding)
    rows = read_source_rows(sources, column_spec.with_label(data.label_column, keep_class_ids=has_class_ids))
    return evaluate_classifier(classifier, (row for _, row in rows))


def _evaluate_episodes(
    uri: Uri, data: DataConfig, config: EvaluationConfig, options: EvaluateOptions
) -> dict[str, Any]:
    texts = read_unlabelled(data.unlabelled, data.text_column, data.encoding)
    needs_episodic_head = bool(texts) or options.transductive
    if options.head == "refined" and needs_episodic_head:
        raise UserError("--head refined cannot be combined with --unlabelled or --transductive. Leave one out.")
    from fewshot.classifier.loading import is_encoder, load_untrained_model
    from fewshot.evaluation.episodic import build_evaluation_sampler, evaluate_model
    from fewshot.evaluation.refined_head import predict_with_refined_head
    from fewshot.model import Model, move_to_device, select_device
    from fewshot.training.planning import open_merged_dataset

    with open_merged_dataset(data, config) as dataset:
        sampler = build_evaluation_sampler(dataset, config, options.classes, options.seed)
        pool = (texts, build_evaluation_sampler(dataset, config, "valid", max_rows=VALID_ROWS)) if texts else None
        is_untrained = is_encoder(parse_uri(uri))
        model = load_untrained_model(str(uri), options.prompt) if is_untrained else Model.load(uri)
        model.validate_prompt(options.prompt)
        head = options.head or ("refined" if is_untrained and not needs_episodic_head else "episodic")
        move_to_device(model.method, select_device(options.device), options.precision)
        return evaluate_model(
            model,
            sampler,
            config.episodes,
            allow_seen=options.allow_seen,
            transductive=options.transductive,
            pool=pool,
            predict=partial(predict_with_refined_head, class_names=dataset.names) if head == "refined" else None,
        )


def _is_suite(data: DataConfig) -> bool:
    """Whether `data` is one directory whose entries are different datasets, and not the parts or splits of one."""
    if len(data.data) != 1 or (location := parse_uri(data.data[0])).is_file() or get_artifact_format(location):
        return False
    if any(name.partition("/")[2] == MANIFEST_FILE for name in location.list_files()):
        return all(map(is_staged, list_entries(location)))
    sources = find_sources(location)
    if any(source.role or source.documents for source in sources):
        return False
    spec = ColumnSpec.for_texts(data.text_column, data.encoding).with_label(data.label_column)
    label_sets = [{row.label for _, row in read_source_rows([source], spec)} for source in sources]
    # Parts of one dataset have one class each, or they all share classes.
    return min(map(len, label_sets)) > 1 and not set.intersection(*label_sets)


def _evaluate_suite(uri: Uri, data: DataConfig, options: EvaluateOptions) -> dict[str, Any]:
    if not data.data:
        raise UserError("--data is missing. Pass labelled files, or a directory of them.")
    from fewshot.classifier.estimator import Classifier
    from fewshot.evaluation.suite import evaluate_suite

    reader_options = data.model_dump(include={"text_column", "label_column", "encoding"})
    with ExitStack() as stack:
        locations = find_datasets(data.data)
        datasets = {name: stack.enter_context(open_member(path, reader_options)) for name, path in locations.items()}
        classifier = Classifier.load(uri, device=options.device, precision=options.precision, prompt=options.prompt)
        return evaluate_suite(
            classifier, datasets, range(options.seed, options.seed + options.draws), options.fine_tune
        )


def evaluate_artifact(uri: Uri, data: DataConfig, config: EvaluationConfig, options: EvaluateOptions) -> dict[str, Any]:
    """Score the classifier, model or encoder at `uri` on `data`."""
    import_method(options.method)
    overrides = data.model_dump(exclude_defaults=True) | options.model_dump(exclude_defaults=True)
    episodic_keys = {*overrides, *config.model_fields_set} & _EPISODIC_KEYS
    is_classifier, by_dataset = get_artifact_format(parse_uri(uri)) == "classifier", options.by_dataset
    if by_dataset is None:
        has_suite_keys = bool(options.model_fields_set & {"draws", "fine_tune"})
        by_dataset = has_suite_keys or (not (is_classifier or episodic_keys) and _is_suite(data))
    if not (is_classifier or by_dataset):
        return _evaluate_episodes(uri, data, config, options)
    for name in episodic_keys:
        raise UserError(f"A classifier is scored on all its classes, without episodes. Leave out {format_flag(name)}.")
    return _evaluate_suite(uri, data, options) if by_dataset else _evaluate_classifier(uri, data, options)
