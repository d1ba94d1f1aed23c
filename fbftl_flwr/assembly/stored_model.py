"""The model in a finished run's folder."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.model import restore_model
from fbftl_flwr.defenses.deployment import restore_deployed
from fbftl_flwr.disk.files import read_arrays
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.models.classifier import own_state
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder


@dataclass(frozen=True, eq=False)
class StoredModel:
    scenario: Scenario
    model: TransferModel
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

    def deployed(self) -> nn.Module:
        return restore_deployed(self.model, Methods(self.scenario).inference, self.arrays)

    def own_state(self) -> dict[str, Tensor]:
        return {name: value.contiguous().clone() for name, value in own_state(self.model).items()}
