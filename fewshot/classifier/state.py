"""A classifier's state, as immutable values."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from fewshot.classifier.calibration import Calibration
from fewshot.classifier.diagnostics import Report
from fewshot.classifier.encoding import EncodedExamples
from fewshot.classifier.examples import Examples, Label
from fewshot.classifier.scoring import HeadType, Scorer
from fewshot.classifier.windows import apply_length_limit, encode_texts
from fewshot.model import Model
from fewshot.tables.columns import ColumnSpec, TextColumns

_MAX_EPISODIC_EXAMPLES = 100


@dataclass(frozen=True)
class InitialState:
    """What a fit starts from."""

    model: Model
    has_episodic_head: bool  # true of a meta-trained model, until it is fine-tuned or that head proves worse
    background: Tensor  # vectors of texts on unrelated topics; empty until `encode_background`
    training_text_hashes: frozenset[int] = frozenset()  # of the texts that its encoder was fine-tuned on
    calibration: Calibration = field(default_factory=Calibration)  # kept if no other texts can be held out

    def select_head(self, examples: Examples) -> HeadType:
        """A meta-trained model keeps the head that it was trained for, if `examples` are about an episode's size."""
        is_small = len(examples.texts) <= _MAX_EPISODIC_EXAMPLES and len(set(examples.weights)) <= 1
        return "episodic" if self.has_episodic_head and is_small else "refined"

    def encode_background(self) -> InitialState:
        """Return this state with its `background` filled in."""
        if len(self.background):
            return self
        texts = json.loads(Path(__file__).with_name("background.json").read_bytes())["texts"]
        return replace(self, background=encode_texts(self.model.method, texts).vectors)

    def limit_length(self, max_length: int | None) -> InitialState:
        """Return a view that reads `max_length` tokens of each text. None keeps the limit."""
        if max_length is None or max_length == self.model.method.max_tokens:
            return self
        return replace(self, model=replace(self.model, method=apply_length_limit(self.model.method, max_length)))


@dataclass(frozen=True)
class ClassifierState:
    initial: InitialState  # of a later refit: the model after fine-tuning, and its calibration
    examples: Examples
    encoded: EncodedExamples
    scorer: Scorer
    report: Report
    text_columns: tuple[str, ...] = ()  # of the files that `fewshot fit` read
    removed_classes: frozenset[Label] = frozenset()  # by `remove_class`, so that `save` may drop them; not stored

    @property
    def model(self) -> Model:
        return self.initial.model

    @property
    def calibration(self) -> Calibration:
        return self.initial.calibration

    def get_column_spec(self, text_columns: TextColumns, encoding: str | None) -> ColumnSpec:
        """Return the user's `text_columns`, or else those of the examples, which a file may lack."""
        return ColumnSpec.for_texts(text_columns or self.text_columns, encoding, optional=not text_columns)
