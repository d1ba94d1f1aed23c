"""Running a sweep's unfinished cells, and reporting on all of them."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from fbftl_flwr.errors import InputError
from fbftl_flwr.report.page import write_report
from fbftl_flwr.store.run_folder import exclusive, is_occupied
from fbftl_flwr.store.sweep_folder import INDEX, CellEntry, write_index
from fbftl_flwr.sweeps.grid import Cell
from fbftl_flwr.sweeps.machine import Outcome, run_here
from fbftl_flwr.sweeps.survey import Surveyed, survey

log = logging.getLogger(__name__)


def run_cells(
    cells: Sequence[Cell], out: Path, *, workers: int | None = None, ray_address: str | None = None
) -> list[CellEntry]:
    """A cell that fails is recorded, and the others go on."""
    out = out.expanduser().absolute()
    if is_occupied(out) and not (out / INDEX).is_file():
        raise InputError(f"--out: {out} is not empty and holds no sweep; choose another folder")
    surveyed = survey(cells, out)
    entries = {item.cell.key: _entry(item, out, None) for item in surveyed}
    pending = [item for item in surveyed if not item.finished]
    log.info("%d cells, of which %d are finished", len(surveyed), len(surveyed) - len(pending))
    with exclusive(out):
        write_index(out, list(entries.values()))
        with closing(_outcomes(pending, workers, ray_address)) as outcomes:
            for done, (item, error) in enumerate(outcomes, start=1):
                if error is None:
                    log.info(
                        "Cell %d/%d, %s: %s", done, len(pending), item.cell.title, _scores(item)
                    )
                else:
                    log.error(
                        "Cell %d/%d, %s, failed: %s", done, len(pending), item.cell.title, error
                    )
                    entries[item.cell.key] = _entry(item, out, error)
                    write_index(out, list(entries.values()))
        write_report(out)
    return list(entries.values())


def _outcomes(
    pending: Sequence[Surveyed], workers: int | None, ray_address: str | None
) -> Generator[Outcome, None, None]:
    if pending and ray_address:
        from fbftl_flwr.sweeps.cluster import run_on_cluster

        yield from run_on_cluster(pending, ray_address)
    elif pending:
        yield from run_here(pending, workers)


def _entry(item: Surveyed, out: Path, error: str | None) -> CellEntry:
    folder = item.folder.path.relative_to(out).as_posix()
    return CellEntry(folder=folder, labels=item.cell.labels, error=error)


def _scores(item: Surveyed) -> str:
    result = item.folder.read_result()
    success = result.attack_success and result.attack_success.attacked
    return f"accuracy {result.accuracy:.1%}" + (f", success {success.rate:.1%}" if success else "")
