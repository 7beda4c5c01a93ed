"""PGCA's settings, recipes and ablations."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from fewshot.config.schema import MIXTURE_PROTOCOL, MethodConfig
from fewshot.encoders.names import BERT, DISTILBERT
from fewshot.methods.registry import register_method


class PgcaConfig(MethodConfig):
    parts = ("gcn", "discriminator", "label-words", "inner-loop")
    controls: ClassVar = {"PBML": {"without": ["gcn", "discriminator"]}}
    inference_keys = ("words_by_shots", "inner_steps", "inner_lr", "gcn_inner_lr")
    file_keys = ("label_words", "wordnet")
    requires_cloze_head = True

    template: str = "{text} [SEP] article about [MASK] ."
    """The cloze template, with {text} and [MASK] once each. Its words' embeddings are learnt."""
    label_word_count: int = Field(20, ge=1, le=1000)
    """Label words for each class, the name's own included."""
    label_words: str | None = None
    """A JSON or YAML file that lists words for each label."""
    wordnet: str | None = None
    """WordNet's database directory, as a source of label words."""
    words_by_shots: bool = False
    """Divide the label words' weight by the square root of the number of shots."""
    inner_steps: int = Field(20, ge=1, le=1000)
    """Gradient steps on an episode's supports."""
    inner_lr: float = Field(0.01, gt=0)
    """The inner learning rate of the sentence branch."""
    gcn_inner_lr: Annotated[float, Field(gt=0)] | Literal["tied"] = 0.1
    """The inner learning rate of the GCN branch, or `tied` for that of the sentence branch."""
    self_share: float = Field(0.9, gt=0, lt=1)
    """The weight of a node's self-loop in each GCN layer."""
    adversarial_weight: float = Field(0.1, ge=0)
    """The weight of the discriminator's reversed gradient."""

    @field_validator("template")
    @classmethod
    def _validate_template(cls, template: str) -> str:
        if template.count("{text}") != 1 or template.count("[MASK]") != 1:
            raise ValueError("it must contain {text} and [MASK] once each, as in '{text} this is about [MASK] .'")
        return template

    def get_unused_keys(self) -> set[str]:
        keys_by_part = {
            "gcn": {"gcn_inner_lr", "self_share"},
            "discriminator": {"adversarial_weight"},
            "label-words": {"label_word_count", "words_by_shots", "label_words", "wordnet"},
            "inner-loop": {"inner_steps", "inner_lr", "gcn_inner_lr"},
        }
        return set().union(*(keys_by_part[part] for part in self.without))

    @classmethod
    def get_recipes(cls, ways: int, shots: int) -> dict[str, dict[str, Any]]:
        fast = {
            "encoder": DISTILBERT,
            "steps": 200,
            "episodes_per_step": 2,
            "train_ways": 10,
            "train_queries": 1,
            "lr": 3e-5,
            "head_lr": 1e-4,
            "dropout": 0.0,
            "eval_every": 50,
            "valid_rows": 1000,
            "label_word_count": 5,
            "words_by_shots": True,
            "inner_lr": 1e-3,
        }
        accurate = fast | {"encoder": BERT, "steps": 600, "lr": 2e-5, "eval_every": 100, "valid_rows": 2000}
        paper = {
            "encoder": BERT,
            "steps": 2500,
            "episodes_per_step": 4 if shots == 1 else 2,
            "train_ways": ways,
            "lr": 3e-6,
            "warmup": 0.0,
            "weight_decay": 0.0,
            "train_embeddings": True,
            "patience": 10,
            "max_length": 300,
            "dropout": 0.2,
            "gcn_inner_lr": "tied",
            "adversarial_weight": 1.0,
        }
        return {"fast": fast, "accurate": accurate, "paper": paper, "general": fast | MIXTURE_PROTOCOL | {"steps": 900}}

    @property
    def uses_source_set(self) -> bool:
        return self.is_enabled("discriminator")

    @property
    def uses_class_names(self) -> bool:
        return self.is_enabled("label-words")

    def load_label_words(self, names_by_label: Mapping[str, str]) -> dict[str, list[str]]:
        from fewshot.methods.pgca.word_sources import WordNet, read_label_words

        words = {}
        if self.wordnet:
            wordnet, count = WordNet(self.wordnet), self.label_word_count
            words = {label: wordnet.find_words(name, count) for label, name in names_by_label.items() if name}
        return words | (read_label_words(self.label_words, names_by_label) if self.label_words else {})


register_method("pgca", PgcaConfig, "fewshot.methods.pgca.model:Pgca")
