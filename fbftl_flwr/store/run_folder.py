"""A run's folder, which one run owns and no other may overwrite."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fbftl_flwr.disk.files import (
    DamagedFileError,
    read_arrays,
    write_arrays,
    write_bytes,
    write_json,
)
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.store.origin import Origin, what_changed
from fbftl_flwr.store.outcomes import Outcomes
from fbftl_flwr.store.result import FORMAT, Result, RoundLine

log = logging.getLogger(__name__)

OnRound = Callable[[RoundLine], object]


def fresh_path() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def is_occupied(path: Path) -> bool:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out: {path} is not a folder")
    return path.is_dir() and any(not item.name.startswith(".") for item in path.iterdir())


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Create the folder and hold it. The lock ends with the process, however that ends."""
    lock = FileLock(path / ".fbftl.lock", timeout=2)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"--out: another run is using {path}") from error
    except OSError as error:
        raise InputError(f"--out: cannot write to {path}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, on_round: OnRound | None = None) -> None:
        self.path, self.on_round = path.expanduser().absolute(), on_round
        self.scenario_file = self.path / "scenario.json"
        self.result_file = self.path / "result.json"
        self.rounds_file = self.path / "rounds.jsonl"
        self.model_file = self.path / "model.safetensors"
        self.outcomes_file = self.path / "outcomes.safetensors"
        self.gallery_file = self.path / "triggers.png"
        self.checkpoint_file = self.path / "checkpoint.safetensors"

    def require_usable(self, *, resume: bool) -> None:
        if resume and self.scenario_file.is_file():
            return
        # An empty folder is no typing mistake, and lets one command both start and restart a run.
        if resume and (not self.path.exists() or is_occupied(self.path)):
            raise InputError(f"--resume: there is no run in {self.path}")
        if not is_occupied(self.path):
            return
        unfinished = self.scenario_file.is_file() and not self.result_file.exists()
        hint = ", or continue that run with --resume" if unfinished else ""
        raise InputError(f"--out: {self.path} is not empty; choose another folder{hint}")

    @contextmanager
    def claim(self, scenario: dict[str, Any], *, resume: bool) -> Iterator[None]:
        with exclusive(self.path):
            self.require_usable(resume=resume)
            if not self.scenario_file.exists():
                with self.writing():
                    write_json(self.scenario_file, scenario)
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror}. Finished rounds are kept; "
                "continue with --resume"
            ) from error

    def stored_scenario(self) -> dict[str, Any] | None:
        return read_json(self.scenario_file) if self.scenario_file.is_file() else None

    def save_round(self, line: RoundLine, state: Arrays, origin: Origin, pretrained: str) -> None:
        """The log comes first: on resuming, lines past the checkpoint are cut off."""
        with self.writing():
            with self.rounds_file.open("ab") as stream:
                stream.write(f"{line.model_dump_json()}\n".encode())
                stream.flush()
                os.fsync(stream.fileno())
            notes = {
                "round": str(line.round),
                "digests": json.dumps(origin),
                "pretrained": pretrained,
            }
            write_arrays(self.checkpoint_file, state, notes)
        if self.on_round:
            self.on_round(line)

    def follower(self) -> Callable[[], None]:
        """Each call gives `on_round` the lines that another process has added since the last."""
        if (on_round := self.on_round) is None:
            return lambda: None

        def whole_lines() -> list[bytes]:
            exists = self.rounds_file.is_file()
            return self.rounds_file.read_bytes().split(b"\n")[:-1] if exists else []

        seen = len(whole_lines())

        def catch_up() -> None:
            nonlocal seen
            lines = whole_lines()
            for text in lines[seen:]:
                on_round(RoundLine.model_validate_json(text))
            seen = len(lines)

        return catch_up

    def kept(self, stage: str, origin: Origin, make: Callable[[], Arrays]) -> Arrays:
        """What a stage before the rounds made, kept until the run ends. A resumed run needs the
        very same arrays, which neither another device nor an emptied cache would give."""
        path = self.path / f"checkpoint-{stage}.safetensors"
        with suppress(OSError):
            arrays, notes = read_arrays(path)
            if what_changed(json.loads(notes["digests"]), origin) is None:
                return arrays
        if arrays := make():
            with self.writing():
                write_arrays(path, arrays, {"digests": json.dumps(origin)}, durable=False)
        return arrays

    def stored_origin(self) -> Origin | None:
        """That of the result or the checkpoint; None if there is nothing to reuse."""
        if self.result_file.is_file():
            return self.read_result().origin
        with suppress(OSError):
            return dict(json.loads(read_arrays(self.checkpoint_file)[1].get("digests", "{}")))
        return None

    def restore(self, pretrained: str) -> tuple[list[RoundLine], Arrays]:
        """The finished rounds and the state after them. `pretrained` is that model's digest."""
        lines: list[RoundLine] = []
        state: Arrays = {}
        if self.checkpoint_file.exists():
            try:
                state, notes = read_arrays(self.checkpoint_file)
                lines = self.read_rounds(int(notes["round"]))
                if len(lines) < int(notes["round"]):
                    raise DamagedFileError(f"{self.rounds_file} is cut short")
            except (DamagedFileError, InputError) as error:
                log.warning("%s; starting again from round 1", error)
                lines, state = [], {}
            if state and notes["pretrained"] != pretrained:
                raise InputError(
                    f"--resume: {self.path} has lost its copy of the pre-trained model, and this "
                    "machine computes a different one; start a new run in another folder"
                )
        with self.writing():
            text = "".join(f"{line.model_dump_json()}\n" for line in lines)
            write_bytes(self.rounds_file, text.encode())
        return lines, state

    def finish(self, result: Result, model: Arrays, outcomes: Outcomes) -> None:
        with self.writing():
            write_arrays(self.outcomes_file, outcomes.to_arrays())
            write_arrays(self.model_file, model)
            write_json(self.result_file, result.model_dump(mode="json"))
        for path in (self.checkpoint_file, *self.path.glob("checkpoint-*.safetensors")):
            path.unlink(missing_ok=True)

    def read_rounds(self, limit: int | None = None) -> list[RoundLine]:
        if not self.rounds_file.is_file():
            return []
        try:
            with self.rounds_file.open("rb") as stream:
                return [RoundLine.model_validate_json(line) for line in islice(stream, limit)]
        except ValidationError as error:
            raise InputError(f"{self.rounds_file} is damaged") from error

    def read_outcomes(self) -> Outcomes | None:
        if not self.outcomes_file.is_file():
            return None
        try:
            return Outcomes.from_arrays(read_arrays(self.outcomes_file)[0])
        except DamagedFileError as error:
            raise InputError(str(error)) from error

    def read_result(self) -> Result:
        if not self.result_file.is_file():
            raise InputError(f"{self.path} holds no finished run")
        stored = read_json(self.result_file)
        if "scan_format" in stored:
            raise InputError(f"{self.path} holds a scan, not a run")
        if stored.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise InputError(f"{self.result_file} is in a later format; upgrade fbftl-flwr")
        try:
            return Result.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{self.result_file} is not a result of fbftl") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged") from error
