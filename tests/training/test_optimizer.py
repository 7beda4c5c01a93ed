import copy

import pytest
import torch

from fewshot.encoders.linear import Linear
from fewshot.training.optimizer import Optimizer


@pytest.mark.parametrize("clip", [0.01, 1000.0])
def test_optimizer_matches_torch_adamw_with_gradient_clipping(clip):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {"encoder": Linear(4, 9), "head": torch.nn.Linear(9, 2), "unused": torch.nn.Linear(2, 2)}
    )
    model["encoder"].load_state_dict(torch.nn.Linear(4, 9).state_dict())
    reference_model, optimizer = copy.deepcopy(model), Optimizer(model, 0.01, 0.1, 0.5, clip)
    groups = [
        {
            "params": [parameter],
            "lr": 0.5 * (0.01 if "encoder" in name else 0.1),
            "weight_decay": 0.5 * ("weight" in name),
        }
        for name, parameter in reference_model.named_parameters()
    ]
    reference_optimizer = torch.optim.AdamW(groups, eps=1e-6, foreach=False)
    for inputs in torch.randn(5, 7, 4):
        for network, any_optimizer in ((model, optimizer), (reference_model, reference_optimizer)):
            any_optimizer.zero_grad()
            network["head"](network["encoder"](inputs)).square().sum().backward()
        torch.testing.assert_close(
            optimizer.step(0.5), torch.nn.utils.clip_grad_norm_(reference_model.parameters(), clip)
        )
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())
