import pytest
import torch

from fewshot.config.loading import resolve_config
from fewshot.encoders.loading import load_pretrained
from fewshot.methods.registry import build_method


@pytest.fixture
def make_method(tiny_bert):
    def build(method, **overrides):
        torch.manual_seed(0)
        config = resolve_config({"method": method} | overrides).model
        return build_method(config, load_pretrained(tiny_bert, cloze=method == "pgca")).eval()

    return build
