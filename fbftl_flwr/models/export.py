"""A model as a file that needs only PyTorch."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from fbftl_flwr.errors import RunError, brief
from fbftl_flwr.files import write_bytes


def export(
    model: nn.Module, image_shape: Sequence[int], classes: Sequence[str], path: Path
) -> None:
    example = torch.zeros(2, *image_shape)
    # Export wants every tensor to own its storage in order, which channels-last weights do not.
    model.to(memory_format=torch.contiguous_format)
    content = io.BytesIO()
    try:
        program = torch.export.export(
            model.eval(), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
        )
        torch.export.save(program, content, extra_files={"classes.json": json.dumps(classes)})
    except Exception as error:  # Tracing fails in many ways.
        raise RunError(f"torch.export cannot trace this model: {brief(error)}") from error
    write_bytes(path, content.getvalue())
