"""SELP's losses against the paper's equations, written out one query at a time."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from tests.methods.episodes import make_episodes

PAPER = {"distance": "euclidean", "alpha": 0.6, "alpha_by_shots": False, "beta": 4, "center_weight": "learnt"}


def compute_reference_prototypes(support_set, alpha):
    means = torch.stack([support_set.supports[0][support_set.labels[0] == way].mean(0) for way in range(5)])
    return alpha * means + (1 - alpha) * support_set.names[0]


def test_losses_match_the_paper_equations(make_method):
    selp, episodes = make_method("selp", **PAPER), make_episodes(count=1, unit=True)
    selp.log_sigmas.data = torch.tensor([0.3, -0.2])
    prototypes, names = compute_reference_prototypes(episodes.support_set, 0.6), episodes.support_set.names[0]
    center = divergence = 0
    for query, label in zip(episodes.queries[0], episodes.labels[0], strict=True):
        center += torch.dist(query, prototypes[label]) / (2 * 15)
        predicted = torch.softmax(torch.stack([-(torch.dist(query, prototype) ** 2) for prototype in prototypes]), 0)
        simulated = torch.softmax(
            4 * one_hot(label, 5) + torch.softmax(selp.log_name_scale.exp() * names @ query, 0), 0
        )
        divergence += (simulated * torch.log(simulated / predicted)).sum() / 15
    first, second = selp.log_sigmas.exp()
    total = center / (2 * first**2) + divergence / (2 * second**2) + torch.log(first * second)
    losses = selp.compute_losses(episodes)
    actual = [losses[f"loss/{name}"] for name in ("center", "label_distribution", "total")]
    torch.testing.assert_close(actual, [center, divergence, total])


def test_ablated_loss_is_cross_entropy_on_scaled_cosines(make_method):
    selp = make_method("selp", without=["center-loss", "label-distribution"], alpha=0.7, alpha_by_shots=False, scale=7)
    episodes = make_episodes(count=1, unit=True)
    cosines = torch.cosine_similarity(
        episodes.queries[0][:, None], compute_reference_prototypes(episodes.support_set, 0.7), dim=-1
    )
    torch.testing.assert_close(
        selp.compute_losses(episodes)["loss/total"], cross_entropy(7 * cosines, episodes.labels[0])
    )


def test_fixed_center_weight_scales_the_center_loss(make_method):
    losses = make_method("selp", center_weight=0.25).compute_losses(make_episodes(unit=True))
    torch.testing.assert_close(losses["loss/total"], losses["loss/label_distribution"] + 0.25 * losses["loss/center"])


@pytest.mark.parametrize(("alpha", "shots", "mean_weight"), [(0.5, 1, 0.5), (0.5, 4, 0.8), (0, 3, 0), (1, 3, 1)])
def test_alpha_by_shots_weights_the_name_as_examples(make_method, alpha, shots, mean_weight):
    support_set = make_episodes(count=1, shots=shots).support_set
    torch.testing.assert_close(
        make_method("selp", alpha=alpha).compute_prototypes(support_set)[0],
        compute_reference_prototypes(support_set, mean_weight),
    )


def test_labels_ablation_ignores_names(make_method):
    selp, episodes = make_method("selp", without=["labels"]), make_episodes(unit=True)
    renamed = replace(episodes, support_set=replace(episodes.support_set, names=-episodes.support_set.names))
    torch.testing.assert_close(selp.compute_losses(episodes), selp.compute_losses(renamed))


def test_prompt_is_the_softmax_weighted_sum_of_the_pool(make_method):
    pool, name = make_method("selp").pool, torch.randn(32)
    weights = torch.softmax(torch.stack([torch.cosine_similarity(name, key, dim=0) for key in pool.keys]), 0)
    torch.testing.assert_close(pool(name[None])[0], sum(w * v for w, v in zip(weights, pool.values, strict=True)))
