import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

from fewshot.classifier import logistic_head
from fewshot.classifier.logistic_head import L2_PENALTY, fit_logistic_head
from fewshot.methods.heads import LinearHead


def create_problem(seed):
    torch.manual_seed(seed)
    ways, width = 3 + seed, 4 + 3 * seed
    targets = torch.arange(20 * ways) % ways
    features = torch.randn(ways, width)[targets] + 1.5 * torch.randn(len(targets), width)
    zero_head = LinearHead(torch.zeros(1, ways, width), torch.zeros(1, ways))
    return features, targets, torch.rand(len(targets)) + 0.5, zero_head


@pytest.mark.parametrize("seed", range(5))
def test_logistic_head_from_zero_matches_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(logistic_head, "_MAX_BATCH_LOGITS", 100)
    monkeypatch.setattr(logistic_head, "_TOLERANCE", 1e-5)
    features, targets, sample_weights, zero_head = create_problem(seed)
    centred = features.numpy() - np.average(features, axis=0, weights=sample_weights)
    standardized = np.c_[
        centred / np.average((centred**2).sum(1), weights=sample_weights) ** 0.5, np.ones(len(centred))
    ]
    reference = LogisticRegression(alpha=L2_PENALTY, fit_intercept=False, tol=1e-8, max_iter=999).fit(
        standardized, targets, sample_weights
    )
    probabilities = fit_logistic_head(zero_head, features[None], targets[None], sample_weights[None])(features[None])[
        0
    ].softmax(1)
    assert np.allclose(probabilities, reference.predict_proba(standardized), atol=5e-3)


@pytest.mark.parametrize("seed", range(5))
def test_logistic_head_converges_for_any_feature_scale(seed):
    features, targets, sample_weights, zero_head = create_problem(seed)
    features = (100 * features + 1000)[None]
    random_head = LinearHead(0.01 * torch.randn_like(zero_head.weights), zero_head.bias)
    head = fit_logistic_head(random_head, features, targets[None], sample_weights[None])
    assert cross_entropy(head(features)[0], targets) < 1 < cross_entropy(random_head(features)[0], targets)
