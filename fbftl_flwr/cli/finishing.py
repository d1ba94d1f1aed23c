"""What a command prints when its work is done, and whether that work passes."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

if TYPE_CHECKING:
    from fbftl_flwr.report.requirements import Requirement

NOT_MET = 3


def parse_requirements(texts: Sequence[str] | None) -> "list[Requirement]":
    if not texts:
        return []  # Before an import that would slow the refusal of any other mistake.
    from fbftl_flwr.report.requirements import Requirement

    return list(map(Requirement.parse, texts))


def keeping_output_clean(as_json: bool) -> AbstractContextManager[object]:
    """What a user's own code prints must not end up inside the JSON."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def show(
    folder: Path, summarise: Callable[[Path], str], fields: dict[str, Any], *, as_json: bool
) -> None:
    print(f"\n{summarise(folder)}", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps({"folder": str(folder), **fields}, indent=2))


def finish_run(folder: Path, requirements: "Sequence[Requirement]", *, as_json: bool) -> None:
    from fbftl_flwr.report.runs import Run
    from fbftl_flwr.report.summary import printable, summarise

    run = Run.read(folder)
    checks = [requirement.check(run) for requirement in requirements]
    fields = run.result.model_dump(mode="json")
    fields["requirements"] = [check.model_dump() for check in checks]
    show(folder, summarise, fields, as_json=as_json)
    sys.stdout.flush()
    for check in checks:
        print(printable([str(check)]), file=sys.stderr if as_json or not check.passed else None)
    if not all(check.passed for check in checks):
        raise Exit(NOT_MET)
