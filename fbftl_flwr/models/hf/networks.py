"""From a `transformers` checkpoint to a network of images, or to a whole text model."""

import inspect
from typing import Any

from torch import nn

from fbftl_flwr.models.classifier import split_off_head
from fbftl_flwr.models.hf.checkpoint import Checkpoint
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.text_backbone import POOLINGS, PooledText, TextBackbone
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import TEXT_BYTES
from fbftl_flwr.texts.tokens import MOST_TOKENS, Tokeniser

IMAGE_TASK, TEXT_TASK = "ForImageClassification", "ForSequenceClassification"
# The steps of a sentence-transformers model that `PooledText` takes.
SENTENCE_STEPS = ("Transformer", "Pooling", "Normalize")


def has_classifier(name: str) -> bool:
    checkpoint = Checkpoint.named(name)
    return checkpoint.is_for(IMAGE_TASK) or checkpoint.is_for(TEXT_TASK)


def image_network(spec: ModelSpec, classes: int) -> nn.Module:
    """A bare encoder gets the pooling and the head that `transformers` has for its kind."""
    with (checkpoint := Checkpoint.named(spec.name)).reading():
        changes = {} if checkpoint.is_for(IMAGE_TASK) else {"num_labels": classes}
        network = _loaded(checkpoint, f"AutoModel{IMAGE_TASK}", spec, **changes)
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        network.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    return network


def text_model(spec: ModelSpec, classes: int) -> TransferModel:
    """A classifier for so many classes is taken whole. Any other model lends its encoder, and
    has no head yet."""
    with (checkpoint := Checkpoint.named(spec.name)).reading():
        tokeniser = load_tokeniser(checkpoint, spec.input_size)
        fits = max(2, checkpoint.load("AutoConfig").num_labels) == classes
        if checkpoint.is_for(TEXT_TASK) and fits and spec.head_layers is None:
            network = _loaded(checkpoint, f"AutoModel{TEXT_TASK}", spec)
            return split_off_head(TextBackbone(network, tokeniser), (TEXT_BYTES,))
        encoder: Any = _loaded(checkpoint, "AutoModel", spec)
        if hasattr(encoder, "pooler"):
            encoder.pooler = None
        backbone = PooledText(encoder, tokeniser, _pooling(checkpoint))
        backbone.find_map((TEXT_BYTES,))
        return TransferModel(backbone, nn.Sequential())


def load_tokeniser(checkpoint: Checkpoint, limit: int | None) -> Tokeniser:
    tokenizer = checkpoint.load("AutoTokenizer")
    positions = checkpoint.read("config.json").get("max_position_embeddings") or MOST_TOKENS
    most = min(tokenizer.model_max_length, positions, MOST_TOKENS)
    if (limit or 0) > most:
        raise InputError(f"it reads at most {most} tokens; lower model.input_size")
    published = checkpoint.read("sentence_bert_config.json").get("max_seq_length") or most
    return Tokeniser(tokenizer, limit or min(most, published))


def _loaded(checkpoint: Checkpoint, auto_class: str, spec: ModelSpec, **changes: Any) -> nn.Module:
    network, missing = checkpoint.network(auto_class, weights=spec.weights == "default", **changes)
    new = ("pooler.", "classifier.") if changes else ("pooler.",)
    if lacking := [name for name in missing if not name.startswith(new)]:
        raise InputError(f"its weights lack {lacking[0]}, so part of the model would be random")
    module: nn.Module = network
    return module


def _pooling(checkpoint: Checkpoint) -> str:
    """The publisher's, or else the mean, as in sentence-transformers."""
    steps = {step["type"].rpartition(".")[2]: step for step in checkpoint.read("modules.json")}
    if others := steps.keys() - set(SENTENCE_STEPS):
        raise InputError(f"it has a {min(others)} step, but only {SENTENCE_STEPS} can be read")
    if "Pooling" not in steps:
        return "mean"
    settings = checkpoint.read(f"{steps['Pooling']['path']}/config.json")
    modes = [
        str(value) if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in settings.items()
        if key.startswith("pooling_mode") and value
    ]
    mode = "+".join(own.removesuffix("_tokens").removesuffix("_token") for own in modes)
    if mode not in POOLINGS:
        raise InputError(f"it pools by {mode}, but only {', '.join(POOLINGS)} can be read")
    return mode


def _at_any_size(network: nn.Module, args: Any, options: Any) -> tuple[Any, Any]:
    return args, options | {"interpolate_pos_encoding": True}
