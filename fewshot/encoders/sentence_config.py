"""Reads a sentence-transformers model's config files: its pooling, layers, prompt and lowercasing."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fewshot.encoders.sentence_head import POOLING_MODES, SentenceHead
from fewshot.storage.serializer import FormatError

SENTENCE_FILE_PATTERNS = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json"]
SENTENCE_FILE_PATTERNS += [f"[1-9]_*/{name}" for name in ("config.json", "model.safetensors", "pytorch_model.bin")]
# Older releases store one flag per mode, named pooling_mode_MODE and this suffix.
_LEGACY_SUFFIXES = {"cls": "_token", "max": "_tokens", "mean": "_tokens", "weightedmean": "_tokens"}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _get_class_name(qualified_name: str, package: str) -> str:
    return qualified_name.rpartition(".")[2] if qualified_name.startswith(package) else qualified_name


def _get_pooling_modes(config: dict[str, Any]) -> list[str]:
    legacy_flags = {mode: f"pooling_mode_{mode}{_LEGACY_SUFFIXES.get(mode, '')}" for mode in POOLING_MODES}
    modes = config.get("pooling_mode") or [mode for mode, flag in legacy_flags.items() if config.get(flag)]
    return [modes] if isinstance(modes, str) else modes or ["mean"]


def _get_layer_spec(module_type: str, config: dict[str, Any]) -> dict[str, Any]:
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}:
        raise FormatError(f"its {module_type} module does not map the sentence embedding")
    match module_type:
        case "Normalize":
            return {"type": "normalize"}
        case "LayerNorm":
            return {"type": "layer_norm", "width": config["dimension"]}
        case "Dense":
            return {
                "type": "dense",
                "input_width": config["in_features"],
                "output_width": config["out_features"],
                "bias": config.get("bias", True),
                "activation": _get_class_name(config.get("activation_function", "torch.nn.Tanh"), "torch."),
                "residual": config.get("use_residual", False),
            }
    raise FormatError(f"its sentence-transformers module {module_type} is not supported")


def _read_weights(directory: Path) -> dict[str, torch.Tensor]:
    if (directory / "model.safetensors").is_file():
        return safetensors.torch.load_file(directory / "model.safetensors")
    return torch.load(directory / "pytorch_model.bin", "cpu", weights_only=True)


class SentenceConfig:
    """The sentence-transformers config in `directory`. A plain transformers model gets that library's defaults."""

    def __init__(self, directory: Path, model_config: Any) -> None:
        self._hidden_size: int = model_config.hidden_size
        options = _read_json(directory / "config_sentence_transformers.json")
        transformer: dict[str, Any] = next(map(_read_json, sorted(directory.glob("sentence_*_config.json"))), {})
        if "message" in transformer.get("modality_config", {}) or transformer.get("processing_kwargs"):
            raise FormatError("it preprocesses texts with a chat template or with processing_kwargs")
        self.lower_case: bool = transformer.get("do_lower_case", False)
        self.default_prompt: str = (options.get("prompts") or {}).get(options.get("default_prompt_name")) or ""
        self._max_width: int | None = options.get("truncate_dim")

        # A version 1 stored encoder has 1_Pooling and no modules.json.
        modules = _read_json(directory / "modules.json") or [
            {"type": "sentence_transformers.Transformer", "path": ""},
            {"type": "sentence_transformers.Pooling", "path": "1_Pooling"},
        ]
        self._modules = [
            (_get_class_name(module["type"], "sentence_transformers."), directory / module["path"])
            for module in modules
            if not module["type"].endswith(".Dropout")
        ]
        if (types := [name for name, _ in self._modules[:2]]) != ["Transformer", "Pooling"]:
            raise FormatError(f"its first sentence-transformers modules are {types}, not Transformer and Pooling")
        if self._modules[-1][0] == "Normalize":
            self._modules.pop()  # cosine distance normalizes, and Euclidean distance needs the norms
        self._pooling = _read_json(self._modules[1][1] / "config.json")
        if not self._pooling and (directory / "modules.json").is_file():
            raise FormatError(f"{self._modules[1][1].name}/config.json is missing")
        is_causal = (model_config.architectures or [""])[0].endswith("ForCausalLM")
        is_causal = is_causal and getattr(model_config, "is_causal", True)
        self.pooling_modes = _get_pooling_modes(self._pooling or {"pooling_mode": "lasttoken" if is_causal else "mean"})

    def build_head(self, prompt_token_count: int) -> SentenceHead | None:
        """Return the head, or None for plain mean or first-token pooling. It may skip `prompt_token_count` tokens."""
        layers = self._modules[2:]
        skipped_tokens = 0 if self._pooling.get("include_prompt", True) else prompt_token_count
        if self.pooling_modes in (["mean"], ["cls"]) and not (layers or skipped_tokens or self._max_width):
            return None
        specs = [_get_layer_spec(name, _read_json(path / "config.json")) for name, path in layers]
        dense_widths = [spec["output_width"] for spec in specs if spec["type"] == "dense"]
        width = dense_widths[-1] if dense_widths else self._hidden_size * len(self.pooling_modes)
        head = SentenceHead(self.pooling_modes, skipped_tokens, specs, min(width, self._max_width or width))
        for layer, (name, path) in zip(head.layers, layers, strict=True):
            if name != "Normalize":
                layer.load_state_dict(_read_weights(path))
        return head
