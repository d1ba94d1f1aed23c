"""LoRA adapters (Hu et al. 2021) on a model's backbone, through `peft`."""

import copy
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fbftl_flwr.models.classifier import OwnHead, own_head_state
from fbftl_flwr.models.hf.checkpoint import require_extra
from fbftl_flwr.models.spec import Lora
from fbftl_flwr.models.transfer import BACKBONE_PREFIX, TransferModel
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.runtime.errors import InputError

ADAPTER = "default"
PEFT_PREFIX = "base_model.model."


def add_adapters(model: TransferModel, lora: Lora) -> None:
    """From now on only the adapters and the head train. B starts at zero, so no answer changes."""
    require_extra("peft", "model.lora_rank")
    import peft

    network = model.backbone.network
    if any("lora_" in name for name, _ in network.named_parameters()):
        raise InputError("model.lora_rank: this model has adapters already; remove the setting")
    if not (targets := _targets(network)):
        raise InputError("model.lora_rank: the backbone has no linear or convolutional layer")
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    # Like the base, A is the same whatever the run's seed. peft warns as it adapts to GPT-2.
    with seeded_torch(0), warnings.catch_warnings(action="ignore", category=UserWarning):
        peft.inject_adapter_in_model(config, network, ADAPTER)
    trained = (".lora_B.", ".lora_A.") if lora.trains_a else (".lora_B.",)
    model.fixed = {
        name
        for name, _ in model.named_parameters()
        if name in model.fixed
        or (name.startswith(BACKBONE_PREFIX) and not any(part in name for part in trained))
    }
    # The base stays in evaluation mode, so it draws no random numbers.
    model.has_adapters, model.backbone.stochastic = True, False


def merge_adapters(model: TransferModel) -> None:
    """Add each adapter to its layer's weights, and remove it."""
    network = model.backbone.network
    for name, layer in adapted_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())


def export_adapter(model: TransferModel, base: str, classes: list[str], folder: Path) -> None:
    """For `peft.PeftModel.from_pretrained`. A head that the base lacks gets a file of its own."""
    network: Any = model.backbone.network
    own_layers = model.head.own_names if isinstance(model.head, OwnHead) else {}
    arrays = {
        name.replace(f".{ADAPTER}.", "."): value
        for name, value in network.state_dict().items()
        if ".lora_" in name
    }
    head = own_head_state(model)
    added = {k: v for k, v in head.items() if k.rpartition(".")[0] not in own_layers.values()}
    arrays |= {name: value for name, value in head.items() if name not in added}
    config = copy.copy(network.peft_config[ADAPTER])
    config.target_modules = list(adapted_layers(network))
    config.modules_to_save = list(own_layers.values())
    config.base_model_name_or_path, config.inference_mode = base, True
    files = {
        "adapter_model": {PEFT_PREFIX + name: value for name, value in arrays.items()},
        "head": {name.removeprefix("head."): value for name, value in added.items()},
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        config.save_pretrained(str(written := Path(scratch, "adapter")))
        (written / "classes.json").write_text(json.dumps(classes))
        for name, state in files.items():
            if state:
                contiguous = {key: value.contiguous() for key, value in state.items()}
                safetensors.torch.save_file(contiguous, written / f"{name}.safetensors")
        written.rename(folder)


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


def _targets(network: nn.Module) -> list[str]:
    """Its linear layers, or else its convolutions if those hold more of its weights."""
    linear, convolutions = {}, {}
    for name, layer in network.named_modules():
        # `MultiheadAttention` reads its last layer's weight and never calls that layer.
        if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
            continue
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":  # GPT-2's linear one.
            linear[name] = layer.get_parameter("weight").numel()
        elif type(layer) is nn.Conv2d and layer.groups == 1:
            convolutions[name] = layer.weight.numel()
    return list(max(linear, convolutions, key=lambda sizes: sum(sizes.values())))
