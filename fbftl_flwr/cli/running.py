"""`fbftl run`, `sweep`, `report` and `export`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.cli.finishing import finish_run, keeping_output_clean, parse_requirements, show
from fbftl_flwr.cli.options import AsJson, Assignments, Out, Require, Resume, ScenarioFile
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
    require: Require = None,
    as_json: AsJson = False,
) -> None:
    """Run one scenario, with its controls."""
    from fbftl_flwr import api
    from fbftl_flwr.scenario.loading import parse_overrides

    requirements = parse_requirements(require)
    loaded, folder = api.prepare(scenario, parse_overrides(assignments or []), out, resume=resume)
    with keeping_output_clean(as_json):
        api.run(loaded, out=folder.path, engine=engine.value, resume=resume)
    finish_run(folder.path, requirements, as_json=as_json)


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
    as_json: AsJson = False,
) -> None:
    """Run a grid of scenarios."""
    from fbftl_flwr.scenario.loading import parse_overrides
    from fbftl_flwr.store.run_folder import fresh_path
    from fbftl_flwr.sweeps.grid import select

    cells, whole = select(grid, parse_overrides(assignments or []), parse_overrides(only or []))
    out = (out or fresh_path()).expanduser().absolute()
    if dry_run:
        from fbftl_flwr.sweeps.status import check_cells

        statuses = check_cells(cells, out, elsewhere=bool(ray_address))
        lines = {item.cell.title: item.status for item in statuses}
        text = "\n".join(f"{item.cell.title}: {item.status}" for item in statuses)
        print(json.dumps({"folder": str(out), "cells": lines}, indent=2) if as_json else text)
        return
    from fbftl_flwr.report.records import sweep_records
    from fbftl_flwr.report.summary import summarise_folder
    from fbftl_flwr.sweeps.runner import run_cells

    with keeping_output_clean(as_json):
        entries = run_cells(cells, whole, out, workers=workers, ray_address=ray_address)
    show(out, summarise_folder, {"runs": sweep_records(out)} if as_json else {}, as_json=as_json)
    if failed := [entry for entry in entries if entry.error]:
        raise RunError(f"{len(failed)} of {len(entries)} cells failed; run again to retry them")


def report(
    folder: Annotated[Path, Argument(help="A run, sweep, scan, recommendation or folder of runs.")],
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
    from fbftl_flwr.report.recommendation_summary import summarise_recommendation
    from fbftl_flwr.report.scan_summary import summarise_scan
    from fbftl_flwr.report.summary import summarise_folder
    from fbftl_flwr.report.writing import FIGURES
    from fbftl_flwr.store.recommendation import is_recommendation
    from fbftl_flwr.store.scan_result import is_scan

    suffixes = [kind.value for kind in figures or ()]
    folder = write_report(folder, samples=not no_samples, figures=suffixes, every_run=True).parent
    summarise = summarise_scan if is_scan(folder) else summarise_folder
    summarise = summarise_recommendation if is_recommendation(folder) else summarise
    print(f"\n{summarise(folder)}")
    if figures and (folder / FIGURES).is_dir():
        print(f"The figures are in {folder / FIGURES}")


def export(
    folder: Annotated[Path, Argument(help="A finished run.")],
    to: Annotated[
        Path | None,
        Option(
            help="A .pt2, .onnx or .safetensors file, or a folder for LoRA adapters. Default: "
            "model.pt2 or adapter, in the run's folder."
        ),
    ] = None,
) -> None:
    """Write a run's final model for plain PyTorch, as ONNX, or as your own class's weights."""
    from fbftl_flwr.api import export_model
    from fbftl_flwr.models.export import how_to_load

    path = export_model(folder, to)
    print(f"Wrote {path}; {how_to_load(path)}")
