"""The prototypical network's settings and recipes."""

from typing import Any, Literal

from pydantic import Field

from fewshot.config.schema import MIXTURE_PROTOCOL, MethodConfig
from fewshot.encoders.names import BERT, MINILM, MPNET
from fewshot.methods.registry import register_method


class ProtoConfig(MethodConfig):
    pooling: Literal["auto", "mean", "first"] = "auto"
    """Mean pooling, or the first token. auto uses a sentence encoder's own pooling, and mean for other encoders."""
    distance: Literal["cosine", "euclidean"] = "cosine"
    """Scaled cosine, or squared Euclidean distance."""
    scale: float = Field(20.0, gt=0)
    """The inverse temperature that multiplies cosines."""

    def get_unused_keys(self) -> set[str]:
        return {"scale"} if self.distance == "euclidean" else set()

    @classmethod
    def get_recipes(cls, ways: int, shots: int) -> dict[str, dict[str, Any]]:
        """SELP inherits these, so the baseline has its encoder and budget."""
        fast = {
            "encoder": MINILM,
            "steps": 120,
            "eval_every": 40,
            "episodes_per_step": 2,
            "train_ways": 10,
            "train_queries": 2,
            "lr": 3e-5,
            "head_lr": 1e-3,
            "dropout": 0.0,
        }
        accurate = fast | {"encoder": MPNET, "lr": 1e-5, "steps": 300, "eval_every": 100}
        paper = {
            "encoder": BERT,
            "steps": 6000,
            "train_ways": ways,
            "lr": 2e-5,
            "warmup": 0.05,
            "train_embeddings": True,
            "eval_every": 200,
            "patience": 10,
            "max_length": 260,
            "pooling": "first",
            "distance": "euclidean",
        }
        general = fast | MIXTURE_PROTOCOL | {"steps": 900, "lr": 1e-4, "warmup": 0.05, "max_length": 48}
        return {"fast": fast, "accurate": accurate, "paper": paper, "general": general}


register_method("proto", ProtoConfig, "fewshot.methods.proto.model:Proto")
