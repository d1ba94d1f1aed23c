"""Running a sweep's unfinished cells, and reporting on all of them."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from fbftl_flwr.report.page import write_report
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.unread import ignored_settings
from fbftl_flwr.store.origin import what_changed
from fbftl_flwr.store.run_folder import exclusive, fresh_path, is_occupied
from fbftl_flwr.store.sweep_folder import CellEntry, read_index, write_index
from fbftl_flwr.sweeps.grid import Cell
from fbftl_flwr.sweeps.machine import Outcome, run_here
from fbftl_flwr.sweeps.status import CellStatus, check_cells

log = logging.getLogger(__name__)


def run_cells(
    cells: Sequence[Cell],
    whole: Sequence[Cell],
    out: Path,
    *,
    workers: int | None = None,
    ray_address: str | None = None,
) -> list[CellEntry]:
    """Run `cells`, and report on them with the earlier runs of the `whole` grid's other cells.

    A cell that fails is recorded, and the others go on.
    """
    out = out.expanduser().absolute()
    if (earlier := read_index(out)) is None and is_occupied(out):
        raise InputError(f"--out: {out} is not empty and holds no sweep; choose another folder")
    check = partial(check_cells, out=out, elsewhere=bool(ray_address))
    chosen, statuses = {cell.key for cell in cells}, check(cells)
    errors = {entry.folder: entry.error for entry in earlier or ()}
    entries = {item.cell.key: _entry(item, out, None) for item in statuses}
    for item in check([cell for cell in whole if cell.key not in chosen], optional=True):
        error = None if item.finished else errors.get(_entry(item, out, None).folder)
        entries[item.cell.key] = _entry(item, out, _out_of_date(item.outdated) or error)
    entries = {cell.key: entries[cell.key] for cell in whole if cell.key in entries}
    pending = [item for item in statuses if not item.finished]
    if ignored := set.intersection(*(set(ignored_settings(cell.scenario)) for cell in cells)):
        log.info("Nothing in this sweep reads %s", ", ".join(sorted(ignored)))
    log.info("%d cells, of which %d are finished", len(statuses), len(statuses) - len(pending))
    with exclusive(out):
        _set_aside([item for item in pending if item.outdated], out)
        write_index(out, list(entries.values()))
        with closing(_outcomes(pending, workers, ray_address)) as outcomes:
            for done, (item, failure) in enumerate(outcomes, start=1):
                place = f"Cell {done}/{len(pending)}, {item.cell.title}"
                if (error := failure or _changed_meanwhile(item)) is None:
                    log.info("%s: %s", place, _scores(item))
                else:
                    log.error("%s, failed: %s", place, error)
                    entries[item.cell.key] = _entry(item, out, error)
                    write_index(out, list(entries.values()))
        write_report(out)
    return [entries[cell.key] for cell in cells]


def _set_aside(outdated: Sequence[CellStatus], out: Path) -> None:
    kept = out / "outdated" / fresh_path().name
    for item in outdated:
        kept.mkdir(parents=True, exist_ok=True)
        item.folder.path.rename(kept / item.folder.path.name)
    if outdated:
        reason = outdated[0].outdated
        log.warning(
            "%d cells run again, as %s; their results are kept in %s", len(outdated), reason, kept
        )


def _changed_meanwhile(item: CellStatus) -> str | None:
    """Code or data may be edited while a sweep runs, or differ on a cluster's nodes."""
    used = item.folder.read_result().origin
    known = {key: digest for key, digest in item.origin.items() if digest and used.get(key)}
    return _out_of_date(known and what_changed({key: used[key] for key in known}, dict(known)))


def _out_of_date(reason: object) -> str | None:
    return f"out of date, as {reason}" if reason else None


def _outcomes(
    pending: Sequence[CellStatus], workers: int | None, ray_address: str | None
) -> Generator[Outcome, None, None]:
    if pending and ray_address:
        from fbftl_flwr.sweeps.cluster import run_on_cluster

        yield from run_on_cluster(pending, ray_address)
    elif pending:
        yield from run_here(pending, workers)


def _entry(item: CellStatus, out: Path, error: str | None) -> CellEntry:
    folder = item.folder.path.relative_to(out).as_posix()
    cell = item.cell
    return CellEntry(folder=folder, labels=cell.labels, labelled=cell.labelled, error=error)


def _scores(item: CellStatus) -> str:
    result = item.folder.read_result()
    success = result.attack_success and result.attack_success.attacked
    text = f"accuracy {result.accuracy:.1%}"
    if success:
        return f"{text}, success {success.rate:.1%}"
    return f"{text}. {result.verdict.reason}" if result.attack_success and result.verdict else text
