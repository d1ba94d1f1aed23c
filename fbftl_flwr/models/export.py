"""A model as a file that needs only PyTorch, or only an ONNX runtime."""

import io
import json
import warnings
import zipfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.images.modality import PROBE_WORDS, TEXTS, modality_of
from fbftl_flwr.models.text_backbone import OnTokens, tokeniser_of
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError, RunError, brief

WEIGHTS = ".safetensors"
HOW_TO_LOAD = {
    WEIGHTS: "your_model.load_state_dict(safetensors.torch.load_file(path))",
    ".pt2": "torch.export.load(path).module()",
    ".onnx": "onnxruntime.InferenceSession(path).run(None, inputs_by_name)",
}
HOW_TO_LOAD_ADAPTER = "peft.PeftModel.from_pretrained(base_model, path)"
ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# How far ONNX Runtime's logits may lie from PyTorch's, as a share of the largest.
TOLERANCE = 1e-3


def how_to_load(path: Path) -> str:
    return f"load it with {HOW_TO_LOAD_ADAPTER if path.is_dir() else HOW_TO_LOAD[_format(path)]}"


def is_our_export(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/classes.json") for name in archive.namelist())


def export(
    model: nn.Module, image_shape: Sequence[int], classes: Sequence[str], path: Path
) -> None:
    """The suffix of `path` chooses the format."""
    as_onnx = _format(path) == ".onnx"
    if as_onnx and not all(map(find_spec, ONNX_PACKAGES)):
        raise InputError("--to: ONNX needs more packages: pip install 'fbftl-flwr[onnx]'")
    # Export wants every tensor to own its storage in order, which channels-last weights do not.
    model.eval().to(memory_format=torch.contiguous_format)
    if modality_of(image_shape) is TEXTS:
        assert isinstance(model, TransferModel)
        inputs, axes = _check_tokens(model), ["batch", "tokens"]
        model = OnTokens(model)
    else:
        inputs, axes = {"pixels": _check_images(image_shape)}, ["batch"]
    dynamic = [dict.fromkeys(range(len(axes)), torch.export.Dim.AUTO)] * len(inputs)
    try:
        program = torch.export.export(model, tuple(inputs.values()), dynamic_shapes=dynamic)
        names = json.dumps(classes)
        content = _as_onnx(program, names, [*inputs], axes) if as_onnx else _as_pt2(program, names)
        if as_onnx:
            _check_onnx(content, model, inputs)
    except Exception as error:  # Tracing and converting fail in many ways.
        raise RunError(f"Cannot export this model as {_format(path)}: {brief(error)}") from error
    write_bytes(path, content)


def export_weights(state: dict[str, Tensor], path: Path) -> None:
    write_bytes(path, safetensors.torch.save(state))


def _format(path: Path) -> str:
    suffix = path.suffix.lower() or ".pt2"
    if suffix not in HOW_TO_LOAD:
        raise InputError(
            f"--to: cannot write a {suffix} file; end the name in .pt2, .onnx or {WEIGHTS}"
        )
    return suffix


def _as_pt2(program: torch.export.ExportedProgram, classes: str) -> bytes:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={"classes.json": classes})
    return content.getvalue()


def _as_onnx(
    program: torch.export.ExportedProgram, classes: str, inputs: list[str], axes: list[str]
) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # They concern PyTorch's own internals.
        converted = torch.onnx.export(
            program, input_names=inputs, output_names=["logits"], verbose=False
        )
    assert converted is not None
    first: Any = converted.model.graph.inputs[0]
    converted.rename_axes(dict(zip(first.shape, axes, strict=False)))
    # The exporter notes each node's source lines, with their absolute paths.
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    converted.model.metadata_props["classes"] = classes
    return bytes(converted.model_proto.SerializeToString())


def _check_onnx(content: bytes, model: nn.Module, inputs: dict[str, Tensor]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for rows in (slice(1), slice(None)):
        with torch.no_grad():
            expected = model(*(values[rows] for values in inputs.values()))
        fed = {name: values[rows].numpy() for name, values in inputs.items()}
        logits = torch.from_numpy(session.run(None, fed)[0])
        if not (logits - expected).abs().max() <= TOLERANCE * max(1, expected.abs().max()):
            raise RunError("ONNX Runtime's answers differ from PyTorch's; export it as .pt2")


def _check_images(image_shape: Sequence[int]) -> Tensor:
    """From faint to full noise, so that a trigger detector flags some and passes others.

    On a plain image, instance normalisation would magnify rounding errors.
    """
    noise = torch.rand(5, *image_shape, generator=torch.Generator().manual_seed(0))
    return 0.5 + (noise - 0.5) * torch.linspace(0.05, 1, 5).view(-1, 1, 1, 1)


def _check_tokens(model: TransferModel) -> dict[str, Tensor]:
    """Of several lengths, so that the traced program reads its mask."""
    tokeniser = tokeniser_of(model)
    ids, mask = tokeniser.padded([tokeniser.ids(" ".join(PROBE_WORDS[:n])) for n in (2, 5, 3)])
    return {"input_ids": ids, "attention_mask": mask}
