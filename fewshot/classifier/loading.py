"""Loads what a classifier can start from: a saved classifier, a meta-trained model or a pretrained encoder."""

import torch

from fewshot.classifier.serialization import read_classifier
from fewshot.classifier.state import ClassifierState, InitialState
from fewshot.classifier.windows import DEFAULT_MAX_TOKENS
from fewshot.config.classifier import RECIPES, ClassifierConfig
from fewshot.config.loading import build_method_config
from fewshot.config.schema import MethodConfig
from fewshot.encoders.loading import ENCODER_FORMAT, load_pretrained
from fewshot.errors import UserError
from fewshot.methods.registry import build_method, import_method
from fewshot.model import CLASSIFIER, Model, get_model_location, move_to_device, select_device
from fewshot.storage import Location, Uri, parse_uri
from fewshot.storage.artifacts import ArtifactReader, get_artifact_format, read_artifact


def is_encoder(location: Location) -> bool:
    """Whether `location` is a Hub name or an encoder's directory, and not an artifact that lost its manifest."""
    if location.is_file():
        raise UserError(f"--model {location} is a file. Pass a model's directory, or an encoder's name.")
    if format_name := get_artifact_format(location):
        return format_name == ENCODER_FORMAT.name
    return location.is_local and ((location / "config.json").is_file() or not location.list_files())


def load_untrained_model(encoder: str, prompt: str | None) -> Model:
    """Return SELP on the pretrained `encoder`, without the prompt pool, whose weights would be random."""
    backbone = load_pretrained(encoder, prompt=prompt)
    length = min(MethodConfig.model_fields["max_length"].default, backbone.encoder.max_positions)
    config = build_method_config({"method": "selp", "without": "prompt-pool", "max_length": length, "dropout": 0})
    return Model(build_method(config, backbone).eval())


def load_initial_state(
    uri: Uri | None, config: ClassifierConfig
) -> tuple[InitialState, tuple[ClassifierState, float] | None]:
    """Return the state that a fit starts from and, if `uri` is a saved classifier, its state and in-scope rate."""
    import_method(config.method)
    uri = RECIPES[config.recipe].encoder if uri is None else uri
    location, device = parse_uri(uri), select_device(config.device)

    def prepare_model(model: Model) -> Model:
        if config.method not in (None, name := model.method.config.method):
            raise UserError(f"--method {config.method!r} differs from the method of {uri}, {name!r}. Leave it out.")
        model.validate_prompt(config.prompt)
        move_to_device(model.method, device, config.precision)
        return model

    if get_artifact_format(location) == CLASSIFIER.name:
        saved = read_artifact(
            location, CLASSIFIER, lambda artifact: read_classifier(artifact, prepare_model(Model.read(artifact)))
        )
        return saved[0].initial, saved
    is_meta_trained = not is_encoder(location)
    model = prepare_model(Model.load(location) if is_meta_trained else load_untrained_model(str(uri), config.prompt))
    model.method.max_tokens = max(DEFAULT_MAX_TOKENS, model.method.max_tokens)
    return InitialState(model, is_meta_trained, background=torch.empty(0)), None


def require_classifier(uri: Uri) -> None:
    """Raise `UserError` unless `uri` is a saved classifier."""
    location = get_model_location(uri)
    if get_artifact_format(location) in ("model", "adapter", ENCODER_FORMAT.name):
        raise UserError(f"{location} has no classes yet. Run `fewshot fit --model {uri} --examples FILE` first.")
    ArtifactReader(location, CLASSIFIER)
