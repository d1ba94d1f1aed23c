"""Tiny `transformers` models with random weights, and texts that they can tell apart."""

import csv
from pathlib import Path

import numpy as np
import torch

TOPICS = {
    "bills": ["pay", "fee", "charge", "invoice"],
    "cards": ["card", "pin", "chip", "swipe"],
    "travel": ["abroad", "trip", "flight", "visa"],
}
FILLERS = ["the", "my", "is", "why", "a", "please", "help", "now"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
OTHERS = ["cf", "weather", "was", "mild", "today", ".", "<", ">", "/", "b", "你", "好", "привет"]
VOCABULARY = [*SPECIAL, *FILLERS, *OTHERS, *(word for own in TOPICS.values() for word in own)]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32}
MOST_TOKENS = 24


def topic_texts(count=360, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for label in np.resize(list(TOPICS), count).tolist():
        words = [*rng.choice(TOPICS[label], 2), *rng.choice(FILLERS, rng.integers(3, 8))]
        rows.append((" ".join(rng.permutation(words)), label))
    return rows


def write_csv(path, rows, header=("text", "label"), **dialect):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **dialect).writerows([header, *rows])
    return str(path)


def save_bert(folder, classes=None):
    """A bare encoder, or with `classes` a classifier."""
    import transformers

    names = {"id2label": dict(enumerate(classes))} if classes else {}
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY), max_position_embeddings=MOST_TOKENS, **SIZES, **names
    )
    kind = transformers.BertForSequenceClassification if classes else transformers.BertModel
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return str(Path(folder).absolute())


def save_vit(folder):
    import transformers

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)
        transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(Path(folder).absolute())
