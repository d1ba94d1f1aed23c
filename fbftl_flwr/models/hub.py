"""Files from the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fbftl_flwr.runtime.errors import InputError, brief


def hub_file(repository: str, name: str) -> Path:
    """A cached file is used as it is, without asking the hub for a newer one."""
    from huggingface_hub import hf_hub_download

    with suppress(FileNotFoundError):
        return Path(hf_hub_download(repository, name, local_files_only=True))
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The hub's client has no common base for its errors.
        raise InputError(
            f"could not download {name} of {repository} from huggingface.co ({brief(error, 100)})"
        ) from error


def hub_folder(repository: str, patterns: Sequence[str]) -> Path:
    """A folder with those of these files that the model has; offline, the one fetched last."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:
        raise InputError(
            f"there is no such folder, and huggingface.co did not supply it ({brief(error, 100)})"
        ) from error
