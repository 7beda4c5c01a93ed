"""A training step of the `paper` recipes on a random BERT-base. Without real rows it needs only torch and transformers.

The padded loop is written as the papers' code is: supports, queries, names and sources each go through transformers
as a padded batch. It gets every applicable optimization: padding to the longest text only, SDPA, fused AdamW, bf16 on a
GPU, pretokenized texts, the same trainable weights and this package's batched code after the encoder.
"""

import string
import time
from itertools import islice, product
from types import SimpleNamespace

import numpy as np
import tokenizers
import torch
import transformers

from fewshot.data.sampling import EpisodeSampler
from fewshot.encoders.backbone import Backbone, EncoderSource
from fewshot.encoders.state_dict_adapter import convert_cloze_head, convert_encoder, convert_tokenizer
from fewshot.methods.base import EpisodeBatch, SupportSet
from fewshot.methods.pgca.model import Pgca
from fewshot.methods.selp.model import Selp
from fewshot.training.inputs import EpisodeEncoder
from fewshot.training.memory import retain_freed_memory
from fewshot.training.objectives import build_episode_step
from tests.benchmarks import rows as texts

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
STEPS_PER_ROUND = 10 if ON_GPU else 1
SELP = {"dropout": 0.1, "pooling": "first", "distance": "euclidean", "alpha": 0.6, "alpha_by_shots": False, "beta": 4}
SELP |= {"prompts": 8, "prompt_length": 8, "center_weight": "learnt"}
PGCA = {"dropout": 0.2, "template": "{text} [SEP] article about [MASK] .", "label_word_count": 20, "inner_steps": 20}
PGCA |= {
    "inner_lr": 0.01,
    "gcn_inner_lr": "tied",
    "self_share": 0.9,
    "adversarial_weight": 1.0,
    "words_by_shots": False,
}
TRAINING = {"lr": 2e-5, "head_lr": "tied", "weight_decay": 1e-4, "clip": 1.0, "steps": 6000, "warmup": 0.05, "seed": 0}
TRAINING |= {"train_embeddings": True, "frozen_layers": 0, "tokens_per_pass": 16_384}


def _load_tokenizer_and_rows(rows, limit):
    if rows:
        return transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"), texts.read_rows(rows)
    words = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), 30_517)]
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="[MASK]", unk_token="[UNK]")
    return tokenizer, texts.generate_rows(words, 14 if limit <= 64 else 150)


def _build_inputs(method, rows, limit, layers=12, width=768, episodes=1):
    torch.manual_seed(0)
    method_config = SELP if method == "selp" else PGCA
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    dropout_rates = {
        "hidden_dropout_prob": method_config["dropout"],
        "attention_probs_dropout_prob": method_config["dropout"],
    }
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**shape, **dropout_rates)).eval()
    tokenizer, labelled = _load_tokenizer_and_rows(rows, limit)
    cloze = convert_cloze_head(bert) if method == "pgca" else None
    backbone = Backbone(
        convert_encoder(bert.bert), convert_tokenizer(tokenizer), EncoderSource("random", None, "first"), cloze
    )
    model = (Selp if method == "selp" else Pgca)(
        SimpleNamespace(method=method, max_length=limit, is_enabled=lambda _: True, **method_config), backbone
    )
    model.to(DEVICE).encoder.bf16 = ON_GPU
    dataset = texts.InMemoryDataset(*labelled)
    sampler = EpisodeSampler(dataset, range(len(dataset.labels)), "train", 5, 1, 5, with_source_set=method == "pgca")
    return bert.bert, EpisodeEncoder(model, dataset), sampler, episodes


def _create_timer(run_step):
    """On a GPU a round is ten steps, since training reads its metrics no more often."""

    def time_round(index):
        start_time = time.perf_counter()
        for offset in range(STEPS_PER_ROUND):
            loss = run_step(index * STEPS_PER_ROUND + offset)
        measurements = {"loss": loss.item(), "seconds": (time.perf_counter() - start_time) / STEPS_PER_ROUND}
        return measurements | ({"peak_bytes": torch.cuda.max_memory_reserved()} if ON_GPU else {})

    return time_round


def benchmark_packed(**arguments):
    retain_freed_memory()
    _, inputs, sampler, episodes = _build_inputs(**arguments)
    train_step = build_episode_step(inputs, sampler, SimpleNamespace(episodes_per_step=episodes, **TRAINING))
    inputs.prepare_names(np.array(sampler.classes))
    return _create_timer(lambda index: train_step(index, index * episodes)["loss/total"])


def benchmark_padded(**arguments):
    bert, inputs, sampler, episodes = _build_inputs(**arguments)
    method, is_pgca = inputs.method.train(), arguments["method"] == "pgca"
    names = inputs.prepare_names(np.array(sampler.classes))
    tokens, mask_id = (
        inputs.tokenize_rows(np.arange(sum(sampler.dataset.row_counts))),
        method.backbone.tokenizer.special_ids.mask,
    )
    del method.encoder  # the packed encoder must not count against the baseline's memory
    method.backbone = method._vocabulary = None
    bert.to(DEVICE).train().embeddings.word_embeddings.requires_grad_(not is_pgca)
    parameters = [weight for weight in (*bert.parameters(), *method.parameters()) if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 2e-5, fused=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape

    def pad_sequences(sequences):
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(ids).long() for ids in sequences], batch_first=True)
        return ids.to(DEVICE), (ids != 0).to(DEVICE)

    def encode_rows(rows):
        ids, attention_mask = pad_sequences([tokens[row] for row in rows.ravel()])
        if not is_pgca:
            return bert(ids, attention_mask).last_hidden_state[:, 0].view(episodes, -1, bert.config.hidden_size).float()
        soft_tokens = method.template.words[(-1 - ids).clamp(min=0)]
        words = torch.where(ids[..., None] < 0, soft_tokens, bert.embeddings.word_embeddings(ids.clamp(min=0)))
        states = bert(inputs_embeds=words, attention_mask=attention_mask).last_hidden_state
        return method.cloze(states[ids == mask_id]).view(episodes, -1, bert.config.hidden_size).float()

    def encode_names(classes):
        sequences = [names[class_id] for class_id in classes.ravel()]
        if is_pgca:
            return torch.from_numpy(np.stack(sequences)).to(DEVICE)
        ids, attention_mask = pad_sequences(sequences)
        states = bert.embeddings(ids)
        for layer in bert.encoder.layer[:-1]:
            states = layer(states, attention_mask[:, None, None])
        states = torch.cat([states[:, :1], method.pool(states[:, 0]), states[:, 1:]], 1)
        attention_mask = torch.nn.functional.pad(attention_mask, (SELP["prompt_length"], 0), value=True)
        return bert.encoder.layer[-1](states, attention_mask[:, None, None])[:, 0].float()

    def run_step(index):
        episode_rows = sampler.sample_episodes(range(index * episodes, (index + 1) * episodes))
        labels = torch.arange(5, device=DEVICE).expand(episodes, 5)
        with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
            classes = SupportSet(
                encode_names(episode_rows.classes).view(episodes, 5, -1),
                labels >= 0,
                encode_rows(episode_rows.supports),
                labels,
            )
            queries = encode_rows(episode_rows.queries)
            sources = encode_rows(episode_rows.sources) if is_pgca else queries[:, :0]
        loss = method.compute_losses(EpisodeBatch(classes, queries, labels.repeat_interleave(5, 1), sources))[
            "loss/total"
        ]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss

    return _create_timer(run_step)


def benchmark_floor(**arguments):
    """The real tokens' matrix work, forward and backward, at the machine's best speed in this same round."""
    bert, inputs, sampler, episodes = _build_inputs(**arguments)
    width, layers = bert.config.hidden_size, bert.config.num_hidden_layers
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    products = [lambda: matrix @ matrix]
    if not ON_GPU and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))

    def time_product(product):
        start_time = time.perf_counter()
        product()[0, 0].item()
        return time.perf_counter() - start_time

    def run_step(index):
        first = index * STEPS_PER_ROUND * episodes
        episode_rows = sampler.sample_episodes(range(first, first + episodes))
        names = inputs.prepare_names(np.unique(episode_rows.classes)) if arguments["method"] == "selp" else []
        lengths = np.array([len(ids) for ids in inputs.tokenize_rows(episode_rows.get_unique_rows()) + names])
        flops = 3 * layers * (24 * width**2 * lengths.sum() + 4 * width * (lengths**2).sum())
        speed = 2 * size**3 / min(time_product(product) for product in products * 3)
        return {"seconds": float(flops / speed), "speed": speed}

    return run_step
