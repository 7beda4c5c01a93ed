"""Tiny random encoders of each model family, and small labelled files, generated offline."""

import json
import random
import re
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from fewshot.data.staging import SAMPLE_PATH

PACKED_FAMILIES = ("bert", "distilbert", "roberta", "mpnet")
PADDED_FAMILIES = ("electra", "albert", "deberta-v2")


@cache
def get_vocabulary_words():
    return sorted({*re.findall("[a-z]+", SAMPLE_PATH.read_text().lower()), "article", "about", "this", "is"})


def build_tokenizer():
    characters = list("abcdefghijklmnopqrstuvwxyz0123456789.,?'[]")
    tokens = [
        "[CLS]",
        "[PAD]",
        "[SEP]",
        "[UNK]",
        "[MASK]",
        *characters,
        *(f"##{character}" for character in characters),
        *get_vocabulary_words(),
    ]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


def save_encoder(directory, family="bert"):
    """Save a masked language model of `family` to `directory`, and return that path as a string."""
    tokenizer = build_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 48
    if family in ("electra", "albert"):
        sizes["embedding_size"] = 16
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=162, pad_token_id=1, initializer_range=0.1, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForMaskedLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # zero biases and unit norms would hide swapped parameters
                parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_topics(path, classes=18, rows=12, *, shuffle_labels=False):
    """Write JSON lines in which each class has distinct keywords, so that even a random encoder can learn them."""
    generator = random.Random(0)
    vocabulary = generator.sample([word for word in get_vocabulary_words() if len(word) > 3], 3 * classes + 20)
    texts, labels = [], []
    for index in range(classes):
        keywords = vocabulary[3 * index : 3 * index + 3]
        for _ in range(rows):
            text_words = generator.choices(keywords, k=3) + generator.choices(
                vocabulary[-20:], k=generator.randint(1, 6)
            )
            texts.append(" ".join(generator.sample(text_words, len(text_words))))
            labels.append("_".join(keywords[:2]))
    if shuffle_labels:
        generator.shuffle(labels)
    records = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
