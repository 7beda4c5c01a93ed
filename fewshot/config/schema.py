"""The typed, frozen groups of settings. An attribute's docstring is its flag's help."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from fewshot.encoders.names import MINILM
from fewshot.errors import UserError, format_suggestion


def _convert_to_tuple(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | int) else value


Strings = Annotated[tuple[str, ...], BeforeValidator(_convert_to_tuple)]
Device = Literal["auto", "cpu", "gpu"]
TrainingPrecision = Literal["auto", "fp32", "bf16"]
Precision = Literal[TrainingPrecision, "int8"]
VALID_ROWS = 2000
# The episodes of every method's `general` recipe.
MIXTURE_PROTOCOL = {
    "ways": 20,
    "shots": 5,
    "queries": 2,
    "episodes": 100,
    "valid_rows": 3200,
    "eval_every": 300,
    "train_ways": 14,
    "train_queries": 2,
    "episodes_per_step": 1,
}
LIST_SETTINGS = {"data", "valid_data", "examples", "unlabelled", "without", "text_column"}


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class MethodConfig(BaseConfig):
    """A method's settings, which are stored with its model."""

    parts: ClassVar[tuple[str, ...]] = ()  # what `without` can disable; `reproduce --ablations` runs each
    controls: ClassVar[dict[str, dict[str, Any]]] = {}  # further variants for `reproduce`: name -> overrides
    inference_keys: ClassVar[tuple[str, ...]] = ()  # a sweep tunes these again without retraining
    file_keys: ClassVar[tuple[str, ...]] = ()  # paths that are read once, before training, and are not stored
    requires_cloze_head: ClassVar[bool] = False

    method: str = "selp"
    """The model: selp, pgca, proto (the plain prototypical network), or package.module:Class for your own."""
    without: Strings = ()
    """Parts to disable. SELP: labels, prompt-pool, center-loss, label-distribution.
    PGCA: gcn, discriminator, label-words, inner-loop."""
    max_length: int = Field(128, ge=4)
    """The maximum number of tokens of a text, including special tokens and the template."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout in the encoder and in the method's own layers."""

    @field_validator("without")
    @classmethod
    def _validate_parts(cls, parts: tuple[str, ...]) -> tuple[str, ...]:
        for part in parts:
            if part not in cls.parts:
                suggestion = format_suggestion(part, cls.parts) if cls.parts else "It has none: leave the setting out."
                raise ValueError(f"this method has no part {part!r}. {suggestion}")
        return tuple(sorted(set(parts)))

    @classmethod
    def get_recipes(cls, ways: int, shots: int) -> dict[str, dict[str, Any]]:
        """Return each recipe's defaults for evaluation episodes of `ways` classes and `shots` supports."""
        return {"fast": {"encoder": MINILM, "steps": 120, "train_ways": ways, "lr": 3e-5}}

    @property
    def uses_source_set(self) -> bool:
        """Whether a training episode also needs texts of classes outside it."""
        return False

    @property
    def uses_class_names(self) -> bool:
        """Whether a class with a name and no supports can be predicted."""
        return False

    def is_enabled(self, part: str) -> bool:
        """Return whether the method has `part` and `without` does not list it."""
        return part in self.parts and part not in self.without

    def get_unused_keys(self) -> set[str]:
        """Return the settings that have no effect, given the others."""
        return set()

    def load_label_words(self, names_by_label: Mapping[str, str]) -> dict[str, list[str]]:
        """Return the words that describe each label, which are stored with the model."""
        return {}


class DataConfig(BaseConfig):
    """The input files."""

    data: Strings = ()
    """Staged datasets, or labelled files to stage first. By default the embedded sample."""
    unlabelled: Strings = ()
    """Files of unlabelled texts. The test is then scored both with and without them."""
    splits: str | None = None
    """For a plain file: JSON that lists each partition's train, valid and test classes."""
    text_column: Strings = ()
    """For a plain file: the column of texts. Several are joined."""
    label_column: str | None = None
    """For a plain file: the column of labels."""
    label_names: str | None = None
    """For a plain file: a file that gives each label a readable name."""
    encoding: str | None = None
    """For a plain file: its text encoding, unless it is UTF-8, UTF-16 or Windows-1252."""


class TrainingDataConfig(DataConfig):
    """The input files of a run."""

    valid_data: Strings = ()
    """Datasets to validate on. With these, --data is a mixture: each file, staged dataset or entry of a directory is
    one dataset, and all of its classes are trained on."""
    mixture: str | None = None
    """With --valid-data: a YAML file of each dataset's sampling weight and relabellings."""


class EvaluationConfig(BaseConfig):
    """The episodes that a model is scored on."""

    split: str = "01"
    """The partition of the classes."""
    ways: int = Field(5, ge=2)
    """Classes in an episode."""
    shots: int = Field(1, ge=1)
    """Examples of each class in an episode."""
    queries: int = Field(5, ge=1, le=10_000)
    """Queries of each class in a validation or test episode."""
    episodes: int = Field(600, ge=2, le=100_000)
    """Episodes in a validation and in the test."""


class EvaluateOptions(BaseConfig):
    """The options of `evaluate`."""

    method: str | None = None
    """package.module:Class, to import the external method that the model was trained with."""
    classes: Literal["test", "valid"] = "test"
    """The partition's classes to score: test or valid."""
    seed: int = Field(0, ge=0)
    """Seeds the episodes."""
    by_dataset: bool | None = None
    """Score a classifier on each dataset of --data, with all its classes, from names, one example and a few. By default
    for a directory of different datasets."""
    draws: int = Field(3, ge=1, le=1000)
    """With --by-dataset: the number of random draws of examples."""
    fine_tune: bool = False
    """With --by-dataset: also score the default fit, which is much slower."""
    allow_seen: bool = False
    """Score classes that the model was trained on."""
    transductive: bool = False
    """Classify an episode's queries jointly, by soft k-means."""
    head: Literal["episodic", "refined"] | None = None
    """episodic or refined. By default episodic for a model, and refined for an encoder."""
    prompt: str | None = None
    """For an encoder: a prefix for every text."""
    device: Device = "auto"
    """auto, cpu or gpu."""
    precision: Precision = "auto"
    """auto, fp32, bf16 or int8."""


class AdapterOptions(BaseConfig):
    """The options of `export --format adapter`."""

    rank: int = Field(32, ge=1)
    """For an adapter: the rank that each weight matrix's difference is truncated to."""
    tuned_fraction: float = Field(1.0, gt=0, le=1)
    """For an adapter: the factor on the difference. Below 1, it keeps more of the base encoder."""


class SweepOptions(BaseConfig):
    """The size of a sweep."""

    trials: int | None = Field(None, ge=1)
    """The maximum number of trials, the default one included."""
    concurrent: int | None = Field(None, ge=1)
    """The maximum number of concurrent trials."""
    time_budget: float | None = Field(None, gt=0)
    """Minutes after which only the default trial continues."""


class RuntimeConfig(BaseConfig):
    """A run's location and resources. A run may resume with other values."""

    out: str | None = None
    """The run's directory: a local path or s3://BUCKET/KEY."""
    device: Device = "auto"
    """auto, cpu or gpu. auto uses GPUs if the machine or cluster has any or can start any."""
    workers: int | None = Field(None, ge=1)
    """DDP workers. By default one for each GPU, else one with all cores."""
    gpu_share: float = Field(1.0, gt=0, le=1)
    """The fraction of a GPU that a single worker reserves, so that several trials fit on one GPU."""
    tokens_per_pass: int = Field(16_384, ge=1)
    """The maximum number of tokens in a micro-batch of episodes. It does not change the gradient."""
    max_failures: int = Field(5, ge=0)
    """Restarts from the last checkpoint after a worker or node dies."""
    wait_minutes: float = Field(20.0, gt=0)
    """How long to wait for a cluster to provide the workers."""


class RunConfig(RuntimeConfig, EvaluationConfig, TrainingDataConfig):
    """All settings of a run."""

    explicit_keys: frozenset[str] = frozenset()  # set by the user, so never adjusted to the data or the workers
    model: MethodConfig
    recipe: str = "fast"
    """The defaults to start from: fast suits a laptop, accurate has a larger encoder, paper the published settings,
    and general trains on a mixture of datasets."""
    encoder: str = Field(min_length=1)
    """A BERT-like model: a Hugging Face name, a directory, a URI that `fewshot download --out` wrote, or a
    trained model to start from."""
    prompt: str | None = None
    """A prefix for every text, such as "query: " for E5. By default the encoder's own default prompt, if any."""
    steps: int = Field(ge=0)
    """Optimizer steps. 0 evaluates and saves the untrained model."""
    episodes_per_step: int = Field(1, ge=1, le=4096)
    """Episodes in one step, over all workers."""
    train_ways: int = Field(ge=2)
    """Classes in a training episode."""
    train_queries: int = Field(5, ge=1, le=10_000)
    """Queries of each class in a training episode."""
    lr: float = Field(gt=0)
    """The encoder's peak learning rate."""
    head_lr: Annotated[float, Field(gt=0)] | Literal["tied"] = "tied"
    """The peak learning rate of the method's own parameters, or `tied` for the encoder's."""
    warmup: float = Field(0.1, ge=0, le=1)
    """The fraction of the steps with a linear learning-rate warm-up. A linear decay follows."""
    weight_decay: float = Field(1e-4, ge=0)
    """AdamW's weight decay, on matrices only."""
    clip: float = Field(1.0, gt=0)
    """The maximum gradient norm."""
    train_embeddings: bool = False
    """Train the encoder's embeddings too. PGCA's word embeddings stay frozen, since they give its label words."""
    frozen_layers: int = Field(0, ge=0)
    """The number of lower encoder layers to freeze."""
    eval_every: int = Field(100, ge=1)
    """Steps between validations. Each validation writes a checkpoint."""
    valid_rows: int = Field(VALID_ROWS, ge=1)
    """The number of rows that validation episodes are sampled from, divided among the classes."""
    patience: int = Field(5, ge=1)
    """Early stopping: the number of validations without an improvement."""
    precision: TrainingPrecision = "auto"
    """auto, fp32 or bf16. auto is bf16 on a GPU that supports it, and otherwise fp32."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds training episodes, new weights and dropout. Validation and test episodes are the same for every seed."""

    @model_validator(mode="after")
    def _validate_gpu_share(self) -> Self:
        if self.gpu_share < 1 and (self.workers or 1) > 1:
            raise ValueError("--gpu-share needs --workers 1, since NCCL allows one worker per GPU")
        return self

    @model_validator(mode="after")
    def _validate_mixture(self) -> Self:
        if not self.valid_data and (self.mixture or self.recipe == "general"):
            raise ValueError("--mixture and --recipe general need --valid-data, the datasets to validate on")
        if self.valid_data and not self.data:
            raise ValueError("--valid-data needs --data, the datasets to train on")
        if self.valid_data and (self.unlabelled or self.splits or self.label_names):
            raise ValueError("--valid-data cannot be combined with --unlabelled, --splits or --label-names")
        return self

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings as a config file or flags would give them."""
        # A reproduction's digests hash these keys, and version 1 had no prompt.
        excluded_keys = {"model", "explicit_keys", *(["prompt"] if self.prompt is None else [])}
        return self.model.model_dump(mode="json") | self.model_dump(mode="json", exclude=excluded_keys)

    def replace(self, **changes: Any) -> RunConfig:
        """Return a validated copy with `changes` to its own settings or its method's. No recipe is applied."""
        model = validate_config(type(self.model), vars(self.model) | changes)
        return validate_config(RunConfig, vars(self) | changes | {"model": model})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validate_config[Group: BaseModel](group: type[Group], values: Mapping[str, Any]) -> Group:
    """Build `group` from those of `values` that are its fields. Raise `UserError` for the first invalid one."""
    try:
        return group.model_validate({name: value for name, value in values.items() if name in group.model_fields})
    except ValidationError as error:
        errors = error.errors()
        path = errors[0]["loc"][:1]
        reasons = " or ".join(item["msg"].removeprefix("Value error, ") for item in errors if item["loc"][:1] == path)
        subject = f"{format_flag(str(path[0]))} {errors[0]['input']!r} is not valid: " if path else ""
        raise UserError(subject + reasons.replace("Input should", "it should").rstrip(".") + ".") from None
