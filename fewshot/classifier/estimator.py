"""`Classifier`, the Python interface.

It implements scikit-learn's estimator protocol itself. Importing `sklearn.base` would add 0.3 s to the 2.0 s of imports
with which every `predict` command and serving replica starts.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np
from torch.nn.functional import normalize

from fewshot.classifier import fitting
from fewshot.classifier.diagnostics import Report
from fewshot.classifier.examples import Examples, Label, validate_labels, validate_texts, validate_weights
from fewshot.classifier.loading import load_initial_state
from fewshot.classifier.prediction import BatchPrediction, Prediction, predict_batch
from fewshot.classifier.serialization import open_classifier_writer, validate_replacement, write_classifier
from fewshot.classifier.state import ClassifierState, InitialState
from fewshot.classifier.windows import encode_texts, iterate_batches, warn_truncated
from fewshot.config.classifier import IN_SCOPE_RATE, ClassifierConfig
from fewshot.config.loading import validate_setting_names
from fewshot.config.schema import Device, Precision, validate_config
from fewshot.data.labels import match_labels
from fewshot.data.texts import deduplicate_texts, hash_text
from fewshot.errors import UserError, format_suggestion
from fewshot.storage import Uri, parse_uri


@dataclass(eq=False, repr=False)
class Classifier:
    """Classifies texts from a few examples of each class, or from a class's name alone.

    Any number of threads may predict while others change the classes. `in_scope_rate` and `max_length` apply
    immediately, and the other parameters at the next fit.

    Args:
        model: a meta-trained model, a saved classifier or an encoder's name. By default the recipe's encoder.
        method: `package.module:Class`, to import the external method that `model` was trained with.
        recipe: `fast`, or `accurate` for a larger encoder and a longer fine-tune.
        steps: fine-tuning steps. 0 freezes the encoder. By default they follow the number of examples.
        in_scope_rate: the fraction of the classes' texts that stay in scope, 0.93 by default.
        max_length: tokens read of each text. By default a saved classifier's limit, or 8,192 in windows.
        prompt: a prefix for every text, such as "query: " for E5. By default the encoder's.
        class_names: a name for each label, or a list of names for the labels 0, 1, 2 and so on.
        seed: seeds the folds and the fine-tune.
        device: `auto`, `cpu` or `gpu`.
        precision: `auto`, `fp32`, `bf16` or `int8`.
        lr: the peak learning rate. By default 1.5e-4 for MiniLM, and lower for a wider encoder.
        warmup: the fraction of the steps over which the learning rate rises.
        weight_decay: AdamW's weight decay, on matrices only.
        clip: the maximum gradient norm.
        train_embeddings: whether to fine-tune the encoder's embeddings too.
        frozen_layers: the number of lower encoder layers to freeze.
        train_ways: classes in a step.
        examples_per_step: texts in a step, divided among its classes.
        scale: the factor on cosines in the contrastive loss.
        word_dropout: the probability that a word of a training text is dropped.
        sampling_temperature: a lower one puts more similar classes in one step.
        pseudo_label_fraction: the fraction of a step's texts that come from the unlabelled ones, if those are used.
        tuned_fraction: the fine-tuned weights' fraction of the final ones. The rest is the original's.
    """

    model: Uri | None = None
    _: KW_ONLY
    method: str | None = None
    recipe: str = "fast"
    steps: int | None = None
    in_scope_rate: float | None = None
    max_length: int | None = None
    prompt: str | None = None
    class_names: Mapping[Any, str] | Iterable[str] | None = None
    seed: int = 0
    device: Device = "auto"
    precision: Precision = "auto"
    lr: float | None = None
    warmup: float = 0.1
    weight_decay: float = 0.0
    clip: float = 1.0
    train_embeddings: bool = False
    frozen_layers: int = 0
    train_ways: int = 24
    examples_per_step: int = 72
    scale: float = 10.0
    word_dropout: float = 0.15
    sampling_temperature: float = 0.05
    pseudo_label_fraction: float = 2 / 3
    tuned_fraction: float = 0.75

    def __post_init__(self) -> None:
        self._initial_cache: tuple[tuple[Any, ...], InitialState] | None = None
        self._state: ClassifierState | None = None  # replaced atomically, so a reader needs no lock
        self._write_lock = threading.RLock()
        self._is_clone = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_write_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _write_lock=threading.RLock())

    @classmethod
    def load(cls, model: Uri, **parameters: Any) -> Self:
        """Load a saved classifier, ready to predict; or a meta-trained model or an encoder, ready to fit.

        Args:
            model: a local directory, an s3:// URI or an encoder's name.
            **parameters: those of the constructor. No code is imported other than the module that `method` names.
        """
        classifier = cls(model).set_params(**parameters)
        initial, saved = load_initial_state(model, classifier._get_config())
        classifier._initial_cache = classifier._get_cache_key(), initial
        if saved:
            classifier._state, in_scope_rate = saved
            classifier.in_scope_rate = classifier.in_scope_rate or in_scope_rate
        return classifier

    def save(self, uri: Uri, *, overwrite: bool = False) -> None:
        """Write a directory that loads with no network. It contains the examples' texts.

        Args:
            uri: a local directory or an s3:// URI. An earlier classifier there is replaced.
            overwrite: replace it even if that loses classes or examples, other than through `remove_class`.
        """
        state, location = self.get_state(), parse_uri(uri)
        with open_classifier_writer(location) as writer:
            if not overwrite:
                validate_replacement(location, state.examples.classes, state.examples.texts, state.removed_classes)
            write_classifier(writer, state, self._get_config().in_scope_rate)

    def fit(
        self,
        X: Iterable[Any],
        y: Iterable[Any],
        sample_weight: Iterable[float] | None = None,
        *,
        steps: int | None = None,
        descriptions: Mapping[Any, str | None] | None = None,
        unlabelled: Iterable[Any] | None = None,
    ) -> Self:
        """Replace the classes, starting from the model as it was loaded. `report_` then has the diagnostics.

        Args:
            X: the texts.
            y: their labels, as strings or numbers.
            sample_weight: a non-negative weight for each example. 0 excludes it.
            steps: overrides the constructor's `steps` for this call.
            descriptions: by label, a text that replaces the class's name. Such a class needs no example.
            unlabelled: texts that are used if held-out examples show that they help. They are not stored.
        """
        config = self._get_config(**({} if steps is None else {"steps": steps}))
        texts = validate_texts(X)
        labels, weights = validate_labels(y, texts), validate_weights(sample_weight, len(texts))
        examples = Examples().extend(texts, labels, descriptions or {}, weights).apply_class_names(self.class_names)
        if not examples.names:
            raise UserError("There are no examples. Pass texts and their labels.")
        if len(examples.names) == 1:
            raise UserError(f"There is only one class, {examples.classes[0]!r}. Pass examples of at least two classes.")
        pool = None if unlabelled is None else deduplicate_texts(validate_texts(unlabelled), examples.texts)
        with self._write_lock:
            initial = self._get_initial_state()
            hashes = initial.training_text_hashes if self._is_clone else None
            if hashes and 2 * sum(hash_text(text) in hashes for text in examples.texts) > len(examples.texts):
                raise UserError(
                    f"The encoder of {self.model} was fine-tuned on these texts, so cross-validating it on them would "
                    "overstate its accuracy. Start from its base encoder, or read its report_."
                )
            self._state = fitting.fit_classifier(initial, examples, pool, config)
        return self

    def add_examples(self, texts: Iterable[Any], labels: Iterable[Any]) -> Self:
        """Add examples and refit the head. The encoder is not trained.

        Args:
            texts: the examples. One that is already an example gets the new label.
            labels: their labels, of existing or new classes.
        """
        texts = validate_texts(texts, self._state.text_columns if self._state else ())
        labels = validate_labels(labels, texts)
        return self._update_examples(lambda old: old.upsert(texts, labels).apply_class_names(self.class_names))

    def add_class(self, label: Label, description: str | None = None) -> Self:
        """Add a class with no examples, or change a class's description.

        Args:
            label: a string or a number.
            description: a text that replaces the class's name. A numeric label needs one.
        """
        if not isinstance(label, Label | np.generic):
            raise UserError(f"label must be a string or a number; got {type(label).__name__}. Add one class at a time.")
        return self._update_examples(lambda examples: examples.extend([], [], {label: description}))

    def remove_class(self, label: Label) -> Self:
        """Remove a class and its examples.

        Args:
            label: the class. At least two others must remain.
        """

        def remove_label(examples: Examples) -> Examples:
            if not (match := match_labels([label], examples.names)):
                suggestion = format_suggestion(str(label), map(str, examples.names))
                raise UserError(f"There is no class {label!r}. {suggestion}")
            if len(examples.names) <= 2:
                raise UserError(f"Without {label!r} fewer than two classes would be left. Add another class first.")
            return examples.remove_class(match[label])

        self.get_state()  # raises if unfitted
        return self._update_examples(remove_label)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted and with their original types. The columns of `predict_proba` follow them."""
        return self.get_state().examples.class_array

    @property
    def report_(self) -> Report:
        """The estimated accuracy and the diagnostics of the current classes and examples."""
        if (state := self.get_state()).report.is_outdated:
            with self._write_lock:
                if (state := self.get_state()).report.is_outdated:
                    state = self._state = fitting.refresh_report(state, self._get_config().seed)
        return state.report

    def predict(self, X: Iterable[Any]) -> np.ndarray:
        """Return each text's most probable label.

        Args:
            X: the texts. An empty one gets "", or None if the labels are numbers.
        """
        return self._predict_labels(self.get_state(), X)

    def predict_proba(self, X: Iterable[Any]) -> np.ndarray:
        """Return calibrated probabilities, [texts, classes].

        Args:
            X: the texts. An empty one gets uniform probabilities.
        """
        return np.concatenate([batch.probabilities for batch in self._predict_batches(self.get_state(), X)])

    def transform(self, X: Iterable[Any]) -> np.ndarray:
        """Return unit vectors [texts, width] from the fine-tuned encoder or, before a fit, from the model as loaded.

        Args:
            X: the texts. The examples' boilerplate is left out of a long one.
        """
        state = self.get_state() if self._state else None
        method = (state or self._get_initial_state()).model.method
        parts, truncated_count = [], 0
        for batch in iterate_batches(validate_texts(X, state.text_columns if state else ())):
            encoded = encode_texts(method, batch)
            vectors = encoded.remove_boilerplate(state.encoded.boilerplate) if state else encoded.vectors
            parts.append(normalize(vectors, dim=-1).cpu().numpy())
            truncated_count += encoded.truncated_count
        warn_truncated(truncated_count, method)
        return np.concatenate(parts)

    def in_scope(self, texts: Iterable[Any]) -> np.ndarray:
        """Return False for each text that fits none of the classes.

        Args:
            texts: the texts. An empty or unreadable one is out of scope.
        """
        return np.concatenate([batch.in_scope for batch in self._predict_batches(self.get_state(), texts)])

    def classify(self, texts: Iterable[Any], *, top_k: int = 1, nearest: int = 0) -> list[Prediction]:
        """Return each text's label, confidence, scope, ranking and nearest examples, from one pass.

        Args:
            texts: the texts.
            top_k: the number of classes in each `ranking`.
            nearest: the number of examples in each `nearest`.
        """
        if top_k < 1 or nearest < 0:
            raise UserError(f"top_k must be at least 1 and nearest at least 0; got {top_k=} and {nearest=}.")
        batches = self._predict_batches(self.get_state(), texts)
        return [prediction for batch in batches for prediction in batch.list_predictions(top_k, nearest)]

    def score(self, X: Iterable[Any], y: Iterable[Any], sample_weight: Iterable[float] | None = None) -> float:
        """Return the accuracy.

        Args:
            X: the texts. Empty ones are skipped.
            y: their labels. A label matches its class in any spelling, as 1 does "1".
            sample_weight: a non-negative weight for each text.
        """
        state = self.get_state()
        texts = validate_texts(X, state.text_columns)
        labels = validate_labels(y, texts)
        weights = validate_weights(sample_weight, len(texts)) * np.array(list(map(bool, texts)))
        if not weights.any():
            raise UserError("There are no examples to score. Pass texts and their labels.")
        classes, predictions = match_labels(labels, state.examples.classes), self._predict_labels(state, texts)
        is_correct = [classes.get(label) == prediction for label, prediction in zip(labels, predictions, strict=True)]
        return float(np.average(is_correct, weights=weights))

    def get_state(self) -> ClassifierState:
        """Return the current state, which no later call changes."""
        if (state := self._state) is None:
            from fewshot.classifier.not_fitted import ClassifierNotFittedError

            raise ClassifierNotFittedError("The classifier has no classes yet. Call fit, add_examples or add_class.")
        if self.max_length is None:
            return state
        return replace(state, initial=state.initial.limit_length(self._get_config().max_length))

    def threshold(self) -> float:
        """Return the scope score, roughly a cosine to the nearest class, from which a text is in scope."""
        return self._get_threshold(self.get_state())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters. `deep` has no effect, since none of them is an estimator."""
        return {name: getattr(self, name) for name in _DEFAULTS}

    def set_params(self, **parameters: Any) -> Self:
        """Set `parameters`, which are the constructor's."""
        validate_setting_names(parameters, _DEFAULTS)
        vars(self).update(parameters)
        return self

    def __repr__(self) -> str:
        parameters = self.get_params().items()
        changed = (f"{name}={value!r}" for name, value in parameters if repr(value) != repr(_DEFAULTS[name]))
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy. It shares the loaded model, which a fit never changes."""
        clone = copy.copy(self)
        clone._state, clone._is_clone = None, True
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags, TransformerTags

        input_tags = InputTags(one_d_array=True, two_d_array=False, string=True)
        return Tags("classifier", TargetTags(required=True), TransformerTags(), ClassifierTags(), input_tags=input_tags)

    def _get_config(self, **overrides: Any) -> ClassifierConfig:
        return validate_config(ClassifierConfig, self.get_params() | overrides)

    def _get_cache_key(self) -> tuple[Any, ...]:
        return self.model or self.recipe, self.method, self.prompt, self.device, self.precision

    def _get_initial_state(self) -> InitialState:
        if self._initial_cache is None or self._initial_cache[0] != self._get_cache_key():
            self._initial_cache = self._get_cache_key(), load_initial_state(self.model, self._get_config())[0]
        return self._initial_cache[1].limit_length(self._get_config().max_length)

    def _update_examples(self, update: Callable[[Examples], Examples]) -> Self:
        with self._write_lock:
            state = self.get_state() if self._state else None
            examples = update(state.examples if state else Examples())
            if examples.names:
                previous = state or self._get_initial_state()
                self._state = fitting.refit_classifier(previous, examples, self._get_config().seed)
        return self

    def _get_threshold(self, state: ClassifierState) -> float:
        if len(state.examples.names) == 1:
            raise UserError(f"There is only one class, {state.examples.classes[0]!r}. Add another one first.")
        return state.calibration.get_threshold(self._get_config().in_scope_rate or IN_SCOPE_RATE)

    def _predict_batches(self, state: ClassifierState, texts: Iterable[Any]) -> Iterator[BatchPrediction]:
        threshold, truncated_count = self._get_threshold(state), 0
        for batch in iterate_batches(validate_texts(texts, state.text_columns)):
            yield (result := predict_batch(state, batch, threshold))
            truncated_count += result.truncated_count
        warn_truncated(truncated_count, state.model.method)

    def _predict_labels(self, state: ClassifierState, texts: Iterable[Any]) -> np.ndarray:
        parts = [(batch.probabilities.argmax(1), batch.is_empty) for batch in self._predict_batches(state, texts)]
        targets, is_empty = map(np.concatenate, zip(*parts, strict=True))
        classes = state.examples.class_array
        labels = classes[targets]
        if is_empty.any():
            labels = labels.astype(object)
            labels[is_empty] = "" if isinstance(classes[0], str) else None
        return labels


_DEFAULTS = {field.name: field.default for field in fields(Classifier)}
