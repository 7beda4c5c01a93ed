import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, prelu

from fewshot.errors import UserError
from fewshot.methods.heads import LinearHead, run_inner_loop
from fewshot.methods.pgca.word_sources import WordNet, read_label_words
from tests.methods.episodes import make_episodes


@pytest.mark.parametrize("template", ["{text} [SEP] article about [MASK] .", "about [MASK] . {text}", "{text} [MASK]"])
def test_untrained_template_matches_transformers(make_method, tiny_bert, template):
    pgca = make_method("pgca", template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert).eval()
    ids = tokenizer(template.format(text="my card is lost"), return_tensors="pt")["input_ids"]
    expected = model.cls.predictions.transform(model.bert(ids).last_hidden_state)[ids == tokenizer.mask_token_id]
    torch.testing.assert_close(
        pgca.encode_sequences(pgca.tokenize(["my card is lost"])[0]), expected, atol=1e-5, rtol=1e-4
    )


def test_template_survives_truncation_and_literal_mask_tokens(make_method):
    pgca = make_method("pgca", max_length=16)
    (ids,), truncated = pgca.tokenize(["[MASK] card [SEP] " * 100])
    mask = pgca.backbone.tokenizer.special_ids.mask
    assert (len(ids), truncated, ids.tolist().count(mask)) == (16, 1, 1)
    assert ids[pgca.template.get_mask_positions([ids])[0]] == mask


def test_label_words_have_equal_weight_for_any_token_count(make_method):
    pgca = make_method("pgca")
    pgca.label_words = {"lost": ["card", "zzz"]}
    (card, subword_ids), _ = pgca.backbone.tokenizer.encode_tokens(["card", "zzz"], 8)
    assert (len(card), len(subword_ids)) == (1, 3)
    table = pgca.encoder.word_embeddings
    expected = normalize(table[card[0]] + table[subword_ids].mean(0), dim=0)
    torch.testing.assert_close(pgca.encode_names(["lost"])[0], expected)


def test_name_expansion_finds_related_words(minilm):
    from fewshot.encoders.loading import load_pretrained
    from fewshot.methods.pgca.label_words import Vocabulary

    words = Vocabulary(load_pretrained(minilm)).expand_name("football", 20)
    assert (words[0], len(set(words))) == ("football", 20)
    assert "soccer" in words


def test_inner_loop_matches_sgd_and_is_first_order():
    support_set = make_episodes(count=1).support_set
    initial_head = LinearHead(support_set.names.clone().requires_grad_(), torch.zeros(1, 5))
    adapted = run_inner_loop(initial_head, support_set.supports, support_set.labels, 7, 0.05)
    layer = torch.nn.Linear(32, 5)
    layer.load_state_dict({"weight": support_set.names[0], "bias": torch.zeros(5)})
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for _ in range(7):
        optimizer.zero_grad()
        cross_entropy(layer(support_set.supports[0]), support_set.labels[0]).backward()
        optimizer.step()
    torch.testing.assert_close([adapted.weights[0], adapted.bias[0]], [layer.weight, layer.bias])
    assert (torch.autograd.grad(adapted.weights.sum(), initial_head.weights)[0] == 1).all()


def test_gcn_matches_a_dense_adjacency_matrix(make_method):
    gcn, episodes = make_method("pgca", self_share=0.7).gcn, make_episodes(count=1)
    supports, labels = episodes.support_set.supports, episodes.support_set.labels
    nodes = torch.cat([supports[0], episodes.queries[0]])
    adjacency = torch.zeros(25, 25)
    for node in range(25):
        for other in set(range(10)) - {node}:  # only supports send
            is_same_class = node < 10 and labels[0, node] == labels[0, other]
            cosine = torch.cosine_similarity(nodes[node], nodes[other], dim=0)
            adjacency[node, other] = torch.exp(
                gcn.log_inverse_temperature.exp() * cosine + gcn.same_class_bias * is_same_class
            )
    adjacency = 0.7 * torch.eye(25) + 0.3 * adjacency / adjacency.sum(1, keepdim=True)
    for weight, activation in zip(gcn.weights, gcn.activations, strict=True):
        nodes = prelu(adjacency @ nodes @ weight, activation.weight)
    states = gcn.propagate(supports, labels)
    torch.testing.assert_close(torch.cat([states[-1], gcn(episodes.queries, states)], 1)[0], nodes)


@pytest.mark.parametrize(("ways", "shots"), [(5, 1), (77, 1), (77, 5), (50, 50)])
def test_gcn_branch_alone_scores_above_chance(make_method, ways, shots):
    pgca, episodes = make_method("pgca"), make_episodes(ways, shots, count=1)
    state = pgca.build_class_state(episodes.support_set)
    logits = pgca.extract_features(state, episodes.queries)[..., 32:] @ state.head.weights[..., 32:].mT
    assert episodes.compute_accuracy(logits) > 0.8


def test_losses_and_gradient_reversal_match_autograd(make_method):
    pgca = make_method("pgca", adversarial_weight=0.3, words_by_shots=False, without=["gcn", "inner-loop"])
    episodes = make_episodes(count=1)
    episodes.sources.requires_grad_()
    losses = pgca.compute_losses(episodes)
    classification = cross_entropy(episodes.queries[0] @ episodes.support_set.names[0].T, episodes.labels[0])
    logits = pgca.discriminator.network(torch.cat([episodes.queries[0], episodes.sources[0]]))[:, 0]
    domain = binary_cross_entropy_with_logits(logits, torch.arange(2.0).repeat_interleave(15))
    torch.testing.assert_close([losses["loss/classification"], losses["loss/domain"]], [classification, domain])
    inputs = [episodes.sources, pgca.discriminator.network[0].weight]
    vector_gradient, discriminator_gradient = torch.autograd.grad(domain, inputs)
    torch.testing.assert_close(
        torch.autograd.grad(losses["loss/total"], inputs), (-0.3 * vector_gradient, discriminator_gradient)
    )


def test_label_words_file_keeps_labels_as_strings(tmp_path):
    names = {"007": "", "no": "no", "lost_card": "lost card"}
    (tmp_path / "words.yaml").write_text("007: [spy]\nno: [never]\nlost card: [stolen, missing]\n")
    expected = {"007": ["spy"], "no": ["never"], "lost_card": ["stolen", "missing"]}
    assert read_label_words(tmp_path / "words.yaml", names) == expected
    (tmp_path / "words.json").write_text(json.dumps({"lost_crad": ["stolen"]}))
    with pytest.raises(UserError, match="Did you mean 'lost_card'"):
        read_label_words(tmp_path / "words.json", names)


@pytest.mark.skipif(not Path("/usr/share/wordnet/index.noun").exists(), reason="needs Debian's wordnet-base")
def test_wordnet_returns_synonyms_and_hypernyms():
    wordnet = WordNet("/usr/share/wordnet")
    words = wordnet.find_words("cars", 20)
    assert (words[0], len(words)) == ("cars", 20)
    assert {"automobile", "motor vehicle"} <= set(words)
    assert wordnet.find_words("zzzz", 20) == ["zzzz"]


@pytest.mark.parametrize(("shots", "weight"), [(1, 1), (4, 0.5)])
def test_label_word_weight_decreases_with_shots(make_method, shots, weight):
    support_set = make_episodes(shots=shots).support_set
    for recipe, expected in (("fast", weight), ("paper", 1)):
        head = (
            make_method("pgca", recipe=recipe, max_length=32, without=["gcn", "inner-loop"])
            .build_class_state(support_set)
            .head
        )
        torch.testing.assert_close(head.weights, expected * support_set.names)
