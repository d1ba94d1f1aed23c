"""`fbftl run`, `sweep`, `report` and `export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.cli.options import Assignments, Out, Resume, ScenarioFile
from fbftl_flwr.runtime.errors import RunError


class Engine(StrEnum):
    local = "local"
    ray = "ray"


class Figures(StrEnum):
    pdf = "pdf"
    svg = "svg"


def run(
    scenario: ScenarioFile = None,
    assignments: Assignments = None,
    engine: Annotated[Engine, Option(help="In this process, or on Ray.")] = Engine.local,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Run one scenario, with its controls."""
    from fbftl_flwr import api
    from fbftl_flwr.scenario.loading import parse_overrides

    loaded, folder = api.prepare(scenario, parse_overrides(assignments or []), out, resume=resume)
    api.run(loaded, out=folder.path, engine=engine.value, resume=resume)
    from fbftl_flwr.report.summary import summarise

    print(f"\n{summarise(folder.path)}")


def sweep(
    grid: Annotated[str, Argument(help="A scenario with a sweep table, or an experiment's name.")],
    out: Annotated[Path | None, Option(help="Its folder; finished cells are skipped.")] = None,
    assignments: Assignments = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="AXIS=A,B", help="Keep some points of an axis; repeatable."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the cells and what is cached.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, help="Cells at a time. Default: one for each core or GPU.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Run the cells on this Ray cluster.")
    ] = None,
) -> None:
    """Run a grid of scenarios."""
    from fbftl_flwr.scenario.loading import parse_overrides
    from fbftl_flwr.store.run_folder import fresh_path
    from fbftl_flwr.sweeps.grid import select

    cells, whole = select(grid, parse_overrides(assignments or []), parse_overrides(only or []))
    out = (out or fresh_path()).expanduser().absolute()
    if dry_run:
        from fbftl_flwr.sweeps.status import check_cells

        for item in check_cells(cells, out, elsewhere=bool(ray_address)):
            print(f"{item.cell.title}: {item.status}")
        return
    from fbftl_flwr.sweeps.runner import run_cells

    entries = run_cells(cells, whole, out, workers=workers, ray_address=ray_address)
    _print_finding(out)
    if failed := [entry for entry in entries if entry.error]:
        raise RunError(f"{len(failed)} of {len(entries)} cells failed; run again to retry them")


def report(
    folder: Annotated[Path, Argument(help="A run, scan, sweep or folder of runs.")],
    figures: Annotated[
        list[Figures] | None,
        Option(case_sensitive=False, help="Also write each chart under figures/; repeatable."),
    ] = None,
    no_samples: Annotated[
        bool,
        Option(
            "--no-samples", "--no-images", help="Show none of your images or texts on any page."
        ),
    ] = False,
) -> None:
    """Write report.html, results.csv, tables.md and tables.tex."""
    from fbftl_flwr.report.page import write_report
    from fbftl_flwr.report.scan_summary import summarise_scan
    from fbftl_flwr.report.writing import FIGURES
    from fbftl_flwr.store.scan_result import is_scan

    suffixes = [kind.value for kind in figures or ()]
    folder = write_report(folder, samples=not no_samples, figures=suffixes, every_run=True).parent
    if is_scan(folder):
        print(f"\n{summarise_scan(folder)}")
    else:
        _print_finding(folder)
    if figures and (folder / FIGURES).is_dir():
        print(f"The figures are in {folder / FIGURES}")


def export(
    folder: Annotated[Path, Argument(help="A finished run.")],
    to: Annotated[
        Path | None,
        Option(help="A .pt2, .onnx or .safetensors file. Default: model.pt2 in the run's folder."),
    ] = None,
) -> None:
    """Write a run's final model for plain PyTorch, as ONNX, or as your own class's weights."""
    from fbftl_flwr.api import export_model
    from fbftl_flwr.models.export import how_to_load

    path = export_model(folder, to)
    print(f"Wrote {path}; {how_to_load(path)}")


def _print_finding(folder: Path) -> None:
    from fbftl_flwr.report.summary import summarise_folder

    print(f"\n{summarise_folder(folder.expanduser().absolute())}")
