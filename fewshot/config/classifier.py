"""The settings of `fewshot fit` and `Classifier`. An attribute's docstring is its flag's help."""

from typing import Literal, NamedTuple

from pydantic import Field

from fewshot.config.schema import BaseConfig, Device, Precision, Strings
from fewshot.encoders.names import MINILM, MPNET

IN_SCOPE_RATE = 0.93


class Recipe(NamedTuple):
    encoder: str  # the default of `model`
    max_steps: int


RECIPES = {"fast": Recipe(MINILM, max_steps=80), "accurate": Recipe(MPNET, max_steps=100)}


class ClassifierConfig(BaseConfig):
    """The parameters of `Classifier`, except `model` and `class_names`."""

    method: str | None = None
    """package.module:Class, to import the external method that the model was trained with."""
    recipe: Literal["fast", "accurate"] = "fast"
    """fast, or accurate for a larger encoder and a longer fine-tune."""
    steps: int | None = Field(None, ge=0)
    """Fine-tuning steps. 0 freezes the encoder. By default one per four examples, from 40 to the recipe's limit."""
    in_scope_rate: float | None = Field(None, gt=0, le=1)
    """The fraction of the classes' texts that stay in scope. A lower rate flags more. `fit` defaults to 0.93."""
    max_length: int | None = Field(None, ge=4)
    """Tokens read of each text. By default a saved classifier's limit, or 8192."""
    prompt: str | None = None
    """A prefix for every text, such as "query: " for E5. By default the encoder's prompt, if any."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the folds and the fine-tune."""
    device: Device = "auto"
    """auto, cpu or gpu."""
    precision: Precision = "auto"
    """auto, fp32, bf16 or int8."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default 1.5e-4 × (384 / the encoder's width)^1.5, and at most 1e-3."""
    warmup: float = Field(0.1, ge=0, le=1)
    """The fraction of the steps over which the learning rate rises. It then falls linearly."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay, on matrices only."""
    clip: float = Field(1.0, gt=0)
    """The maximum gradient norm."""
    train_embeddings: bool = False
    """Fine-tune the encoder's embeddings too."""
    frozen_layers: int = Field(0, ge=0)
    """The number of lower encoder layers to freeze."""
    train_ways: int = Field(24, ge=2)
    """Classes in a step."""
    examples_per_step: int = Field(72, ge=2)
    """Texts in a step, divided among its classes. Each class gets at least one, and its name."""
    scale: float = Field(10.0, gt=0)
    """The factor on cosines in the contrastive loss."""
    word_dropout: float = Field(0.15, ge=0, lt=1)
    """The probability that a word of a training text is dropped."""
    sampling_temperature: float = Field(0.05, gt=0)
    """A lower temperature puts more similar classes in one step."""
    pseudo_label_fraction: float = Field(2 / 3, ge=0, le=1)
    """The fraction of a step's texts that come from the unlabelled ones, if those are used."""
    tuned_fraction: float = Field(0.75, gt=0, le=1)
    """The fine-tuned weights' fraction of the final ones. The rest is the original's, which limits forgetting."""


class FitOptions(BaseConfig):
    """What `fewshot fit` reads and writes."""

    examples: Strings = ()
    """Labelled files, or a directory with a subdirectory for each class."""
    unlabelled: Strings = ()
    """Files of unlabelled texts, which are used if they improve validation accuracy."""
    out: str | None = None
    """The classifier's directory. An earlier classifier there is replaced."""
    overwrite: bool = False
    """Replace it even if classes or examples are lost."""
    model: str | None = None
    """A meta-trained model, a saved classifier or an encoder's name. By default the recipe's encoder."""
    text_column: Strings = ()
    """The column of texts. Several are joined."""
    label_column: str | None = None
    """The column of labels."""
    label_names: str | None = None
    """A file that gives each label a readable name."""
    descriptions: str | None = None
    """A table of label and description. Its classes need no example."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, UTF-16 or Windows-1252."""
