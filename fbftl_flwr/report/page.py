"""Writing a folder's report, whatever the folder holds."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from fbftl_flwr.report.paths import without_paths
from fbftl_flwr.report.recommendation_page import PARTS, recommendation_page
from fbftl_flwr.report.run_page import run_page
from fbftl_flwr.report.runs import Run, find_runs
from fbftl_flwr.report.scan_page import scan_page
from fbftl_flwr.report.sweep_page import address, sweep_page
from fbftl_flwr.report.writing import links_to, write_page
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.processes import map_on_processes
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.store.recommendation import is_recommendation
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.scan_result import is_scan
from fbftl_flwr.store.sweep_folder import sweep_of

log = logging.getLogger(__name__)

PAGES_A_PROCESS = 10  # Fewer do not repay its start.


def write_report(
    path: Path, *, samples: bool = True, figures: Sequence[str] = (), every_run: bool = False
) -> Path:
    """Without `samples`, no page shows the user's data. `figures` are the suffixes of the files to
    draw. Of several runs, only those that lack a link back get a new page, unless `every_run`."""
    path = path.expanduser().absolute()
    if is_recommendation(path):
        for name in PARTS:
            if (path / name).is_dir():
                write_report(path / name, samples=samples, every_run=every_run)
        return write_page(path, recommendation_page(path), samples=samples, figures=figures)
    if is_scan(path):
        return write_page(path, scan_page(path), samples=samples, figures=figures)
    if RunFolder(path).result_file.is_file():
        sweep, cell = sweep_of(path) or (None, None)
        (run,), _ = without_paths([Run.read(path, cell)], [], path)
        page = run_page(run, address(sweep, path) if sweep else None)
        return write_page(path, page, samples=samples, figures=figures)
    runs, unfinished = without_paths(*find_runs(path), path)
    report = write_page(path, sweep_page(path, runs, unfinished), samples=samples, figures=figures)
    due = [run for run in runs if every_run or not _links_back(run, path)]
    write = partial(_write_member, path=path, samples=samples)
    # Matplotlib draws in Python, so threads would not help. Only the command asks for every run.
    processes = min(core_count(), len(due) // PAGES_A_PROCESS) if every_run else 1
    problems = track(map_on_processes(write, due, processes), len(due), "Writing each run's page")
    for problem in filter(None, problems):
        log.warning("%s", problem)
    return report


def _links_back(run: Run, path: Path) -> bool:
    with suppress(OSError):
        return links_to(run.folder.path, address(path, run.folder.path))
    return False


def _write_member(run: Run, path: Path, *, samples: bool) -> str | None:
    """Returns what went wrong. A cell of a sweep further down keeps its labels and its link."""
    folder = run.folder.path
    try:
        if not run.labels and sweep_of(folder):
            write_report(folder, samples=samples)
        else:
            write_page(folder, run_page(run, address(path, folder)), samples=samples)
    except (OSError, InputError) as error:
        return f"The page of {folder} stays as it was: {error}"
    return None
