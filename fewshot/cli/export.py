"""`fewshot export`."""

import argparse
from importlib.util import find_spec

from fewshot.cli.flags import add_settings
from fewshot.config.classifier import ClassifierConfig
from fewshot.config.schema import AdapterOptions, validate_config
from fewshot.errors import UserError
from fewshot.methods.registry import import_method
from fewshot.outputs import resolve_output
from fewshot.storage import Location, parse_uri
from fewshot.storage.artifacts import get_artifact_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, formats = parser.add_argument, ("onnx", "sentence-transformers", "adapter")
    add("--model", required=True, metavar="URI", help="A classifier, or a model. See --format.")
    add("--out", required=True, metavar="URI", help="A new directory.")
    add("--format", choices=formats, default="onnx", help="A classifier, any encoder, or a model's low-rank adapter.")
    add_settings(parser, {name: ClassifierConfig.model_fields[name] for name in ("method", "in_scope_rate")})
    add_settings(parser, AdapterOptions.model_fields)


def _export_model(
    arguments: argparse.Namespace, config: ClassifierConfig, options: AdapterOptions, out: Location
) -> None:
    if config.in_scope_rate:
        raise UserError("--in-scope-rate applies only to --format onnx. Leave it out.")
    from fewshot.adapter import export_adapter
    from fewshot.model import find_trained_model
    from fewshot.sentence_export import export_sentence_encoder

    import_method(config.method)
    if (model := find_trained_model(arguments.model)) is None:
        raise UserError(f"--model {arguments.model} holds no model, run or classifier. Check the path.")
    if arguments.format == "adapter":
        if get_artifact_format(parse_uri(arguments.model)) == "classifier":
            raise UserError(f"--model {arguments.model} is a classifier, and an adapter has no classes. Pass a model.")
        export_adapter(model, out, options.rank, options.tuned_fraction)
        print(f"Adapter of {model.method.backbone.origin.name}: {out}")
    else:
        print(f"Its vectors are within {export_sentence_encoder(model, out):.0e} of the original's: {out}")


def run(arguments: argparse.Namespace) -> None:
    config, out = validate_config(ClassifierConfig, vars(arguments)), resolve_output(arguments.out)
    options = validate_config(AdapterOptions, vars(arguments))
    if options.model_fields_set and arguments.format != "adapter":
        raise UserError("--rank and --tuned-fraction apply only to --format adapter. Leave them out.")
    if arguments.format != "onnx":
        return _export_model(arguments, config, options, out)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("--format onnx needs onnx, onnxruntime and onnxscript. Run: pip install 'fewshot[onnx]'")
    from fewshot.classifier.estimator import Classifier
    from fewshot.classifier.loading import require_classifier
    from fewshot.classifier.onnx import export_onnx

    require_classifier(arguments.model)
    classifier = Classifier.load(
        arguments.model, device="cpu", method=config.method, in_scope_rate=config.in_scope_rate
    )
    text_count, max_difference = export_onnx(classifier, out)
    print(f"On {text_count} texts, its confidences are within {max_difference:.0e} of the original's: {out}")
