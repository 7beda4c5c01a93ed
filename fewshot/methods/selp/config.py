"""SELP's settings, recipes and ablations."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fewshot.methods.proto.config import ProtoConfig
from fewshot.methods.registry import register_method

_ALL_BUT_LABELS = ["prompt-pool", "center-loss", "label-distribution"]


class SelpConfig(ProtoConfig):
    parts = ("labels", *_ALL_BUT_LABELS)
    controls: ClassVar = {
        "names alone": {"alpha": 0, "without": _ALL_BUT_LABELS},
        "proto": {"method": "proto"},
        "names and prototypes, cross-entropy": {"without": _ALL_BUT_LABELS},
    }
    inference_keys = ("alpha", "alpha_by_shots")

    alpha: float = Field(0.5, ge=0, le=1)
    """α: the weight of the supports' mean in a prototype. The class name has weight 1 − α."""
    alpha_by_shots: bool = True
    """Treat α as the weight at one support, and increase the weight with each further support."""
    beta: float = Field(8.0, ge=0)
    """β: the true label's weight in the simulated label distribution."""
    prompts: int = Field(8, ge=1, le=1024)
    """Prompts in the pool."""
    prompt_length: int = Field(8, ge=1, le=128)
    """Vectors in each prompt."""
    center_weight: Annotated[float, Field(ge=0)] | Literal["learnt"] = 0.05
    """The center loss's weight, or `learnt` for uncertainty weighting of both losses."""

    @property
    def uses_class_names(self) -> bool:
        return self.is_enabled("labels")

    def get_unused_keys(self) -> set[str]:
        keys_by_part = {
            "labels": {"alpha", "alpha_by_shots", "prompts", "prompt_length"},
            "prompt-pool": {"prompts", "prompt_length"},
            "center-loss": {"center_weight"},
            "label-distribution": {"beta"},
        }
        return super().get_unused_keys().union(*(keys_by_part[part] for part in self.without))

    @classmethod
    def get_recipes(cls, ways: int, shots: int) -> dict[str, dict[str, Any]]:
        recipes = super().get_recipes(ways, shots)
        recipes["paper"] |= {"alpha": 0.6, "alpha_by_shots": False, "beta": 4.0, "center_weight": "learnt"}
        return recipes


register_method("selp", SelpConfig, "fewshot.methods.selp.model:Selp")
