"""The model in a finished run's folder."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from fbftl_flwr.aggregators.election import VOTERS, unpack
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.model import restore_model
from fbftl_flwr.defenses.deployment import restore_deployed
from fbftl_flwr.defenses.voting_head import voting_model
from fbftl_flwr.disk.files import read_arrays
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods.plugins import HF_PREFIX
from fbftl_flwr.models.adapters import export_adapter, merge_adapters
from fbftl_flwr.models.classifier import own_state
from fbftl_flwr.models.transfer import TransferModel, load_arrays
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder


@dataclass(frozen=True, eq=False)
class StoredModel:
    scenario: Scenario
    single: TransferModel  # If heads vote, it has the pre-trained one.
    arrays: Arrays

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        folder = RunFolder(path)
        result = folder.read_result()
        if result.app:
            raise InputError(
                f"this is an audit of an app; {folder.model_file} holds its network's own state, "
                "for `load_state_dict(safetensors.torch.load_file(...))`"
            )
        try:
            arrays, _ = read_arrays(folder.model_file)
        except OSError as error:
            raise InputError(f"{folder.model_file} is missing or damaged") from error
        scenario, classes = Scenario.model_validate(result.scenario), len(result.classes)
        try:
            model = restore_model(
                scenario, result.image_shape, classes, arrays, format_1=result.format == 1
            )
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"model.name: it has changed since this run, as {error}") from error
        return cls(scenario, model, arrays)

    @cached_property
    def model(self) -> TransferModel:
        """What the federation trained, without any defence at inference."""
        heads = []
        for own in unpack(self.arrays):
            heads.append(copy.deepcopy(self.single.head))
            load_arrays(heads[-1], self.arrays | own, "head.")
        return voting_model(self.single, heads) if heads else self.single

    def deployed(self) -> nn.Module:
        arrays = {k: v for k, v in self.arrays.items() if not k.startswith(f"{VOTERS}/")}
        return restore_deployed(self.single, Methods(self.scenario).inference, arrays, self.model)

    def own_state(self) -> dict[str, Tensor]:
        if self.model is not self.single:
            raise InputError(
                "this run's heads vote, so its weights fit no network with one head; use "
                "`load_model`, or export it as .pt2 or .onnx"
            )
        model = self._unscaled()
        if model.has_adapters:
            merge_adapters(model)
        return {name: value.contiguous().clone() for name, value in own_state(model).items()}

    def export_adapter(self, classes: list[str], folder: Path) -> None:
        base = self.scenario.model.name.removeprefix(HF_PREFIX)
        export_adapter(self._unscaled(), base, classes, folder)

    def _unscaled(self) -> TransferModel:
        """A copy whose head takes the network's own embeddings."""
        model = copy.deepcopy(self.single)
        if (standardiser := model.backbone.standardiser) is not None:
            assert isinstance(model.head[0], nn.Linear)
            standardiser.fold_into(model.head[0])
        return model
