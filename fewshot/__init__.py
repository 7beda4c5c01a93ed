"""Few-shot text classification, meta-trained on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewshot.api import evaluate, stage, train, tune
    from fewshot.classifier.estimator import Classifier

__all__ = ["Classifier", "__version__", "evaluate", "stage", "train", "tune"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import on first use: `Classifier` brings torch, which `fewshot --help` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'fewshot' has no attribute {name!r}")
    return getattr(import_module("fewshot.classifier.estimator" if name == "Classifier" else "fewshot.api"), name)
