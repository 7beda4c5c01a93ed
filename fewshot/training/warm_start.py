"""Starts a run from a trained model in place of a published encoder."""

from collections.abc import Collection
from dataclasses import replace

from fewshot.encoders.backbone import Backbone
from fewshot.errors import UserError
from fewshot.methods.base import Method
from fewshot.model import Model
from fewshot.tables.columns import make_unique_name


def get_warm_backbone(source: Model, name: str, needs_cloze: bool) -> Backbone:
    """Return the trained backbone of `source`, which the user called `name`."""
    backbone = source.method.get_trained_backbone()
    if needs_cloze and backbone.cloze is None:
        raise UserError(f"--encoder {name!r} lacks the language-model head of this method. Start from a PGCA model.")
    origin = replace(backbone.origin, name=name, revision=None)
    return replace(backbone, origin=origin, cloze=backbone.cloze if needs_cloze else None)


def inherit_training(source: Model, method: Method, labels: Collection[str]) -> Model:
    """Copy into `method` each of its own weights that `source` has too, and keep the classes that `source` has seen.

    `labels` are those of the new run, which must not replace an equal label of another dataset.
    """
    shapes = {name: tensor.shape for name, tensor in method.state_dict().items()}
    if getattr(source.method.config, "template", None) != getattr(method.config, "template", None):
        shapes.pop("template.words", None)  # the vectors of other words
    weights = source.method.state_dict()
    shared_weights = {name: tensor for name, tensor in weights.items() if shapes.get(name) == tensor.shape}
    method.load_state_dict(shared_weights, strict=False)
    model, used_labels = Model(method), {*labels, *source.trained_classes}
    for label, name in source.trained_classes.items():
        sample = source.class_samples.get(label)
        key = make_unique_name(label, used_labels) if sample and label in labels else label
        model.trained_classes[key] = name
        model.class_samples |= {key: sample} if sample else {}
    return model
