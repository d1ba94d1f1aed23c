"""A saved model's files, and loading them without running any code that they bring."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fbftl_flwr.methods.plugins import HF_PREFIX
from fbftl_flwr.models.hub import hub_folder
from fbftl_flwr.runtime.errors import InputError, brief

TOKENISER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model")
DESCRIPTION_FILES = ("*config.json", "modules.json", "*_tokens*.json", *TOKENISER_FILES)
WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")  # In order of preference.


def require_extra(package: str, key: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{key}: it needs {package}: pip install 'fbftl-flwr[hf]'")


@dataclass(frozen=True)
class Checkpoint:
    source: str  # A folder's absolute path, or OWNER/NAME.

    @classmethod
    def named(cls, name: str) -> "Checkpoint":
        require_extra("transformers", "model.name")
        return cls(name.removeprefix(HF_PREFIX))

    def has(self, *patterns: str) -> bool:
        return any(any(self._folder().glob(pattern)) for pattern in patterns)

    def read(self, name: str) -> Any:
        """A JSON file's content; empty if there is no such file."""
        path = self._folder() / name
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def is_for(self, task: str) -> bool:
        """Whether it was saved with a head, such as one for `ImageClassification`."""
        return any(task in name for name in self.read("config.json").get("architectures") or ())

    def load(self, auto_class: str, **options: Any) -> Any:
        """Its configuration, tokeniser or image processor."""
        import transformers

        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(self._folder(), trust_remote_code=False, **options)

    def network(self, auto_class: str, *, weights: bool, **changes: Any) -> tuple[Any, list[str]]:
        """The network in float32, and the names of the arrays that the weights did not hold."""
        import torch
        import transformers

        config, loader = self.load("AutoConfig", **changes), getattr(transformers, auto_class)
        if getattr(config, "quantization_config", None):
            raise InputError("its weights are quantised; name the model that they were made from")
        # A configuration may name an implementation on the hub, which is code. On a CPU, plain
        # attention also trains faster than the fused one.
        config._attn_implementation, config._experts_implementation = "eager", None
        config.return_dict = True
        options = {"trust_remote_code": False, "dtype": torch.float32}
        if not weights:
            return loader.from_config(config, **options).eval(), []
        options |= {"use_kernels": False, "weights_only": True, "output_loading_info": True}
        network, report = loader.from_pretrained(self._weights(), config=config, **options)
        return network.eval(), sorted(report["missing_keys"])

    @contextmanager
    def reading(self, key: str = "model.name") -> Iterator[None]:
        """Errors name the setting. The library's own warnings and progress bars are held back."""
        from transformers.utils import logging

        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # The library has no common base for its errors.
            reason = str(error) if isinstance(error, InputError) else brief(error, 200)
            if "trust_remote_code" in str(error):
                reason = "it needs code of its own, which is never run"
            raise InputError(f"{key}: {self.source}: {reason}") from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

    def _folder(self, *more: str) -> Path:
        if Path(self.source).is_absolute():
            if not (folder := Path(self.source)).is_dir():
                raise InputError("there is no such folder")
        else:
            folder = _downloaded(self.source, (*DESCRIPTION_FILES, *more))
        if not (folder / "config.json").is_file():
            raise InputError("it has no config.json; save the model with `save_pretrained`")
        return folder

    def _weights(self) -> Path:
        for pattern in WEIGHT_FILES:
            if any((folder := self._folder(pattern)).glob(pattern)):
                return folder
        raise InputError("it has no model.safetensors or pytorch_model.bin")


_downloaded = cache(hub_folder)
