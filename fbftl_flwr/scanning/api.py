"""Scanning a model from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fbftl_flwr.disk.files import write_arrays, write_bytes, write_json
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.report.page import write_report
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.progress import Stopwatch
from fbftl_flwr.scanning.examination import examine
from fbftl_flwr.scanning.judgement import judge, limits_for
from fbftl_flwr.scanning.picture import draw_triggers
from fbftl_flwr.scanning.subject import load_subject
from fbftl_flwr.scenario.loading import Source
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.environment import environment
from fbftl_flwr.store.run_folder import RunFolder, exclusive, fresh_path
from fbftl_flwr.store.scan_result import CLASSES_SHOWN, TRIGGERS_FILE, ScanResult


def scan(
    source: Source | Scenario = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
) -> ScanResult:
    """Look for a backdoor in a finished run's model, or in the one that a scenario's weights give.

    `overrides` has the keys of `--set`. Files go to `out`, by default a new folder under `runs`.
    A result with no `suspects` does not show that the model has no backdoor.
    """
    stopwatch, folder = Stopwatch(), RunFolder(fresh_path() if out is None else Path(out))
    folder.require_usable(resume=False)
    subject = load_subject(source, overrides or {})
    with exclusive(folder.path), threads(1):
        folder.require_usable(resume=False)
        examination, scenario = examine(subject), subject.scenario
        triggers = examination.triggers
        limits = limits_for(len(subject.classes), triggers.masks[0].numel())
        findings = judge(subject.classes, triggers.sizes.tolist(), examination.successes, limits)
        order = sorted(
            range(len(findings)), key=lambda own: (not findings[own].found, findings[own].size)
        )
        result = ScanResult(
            suspects=[findings[label].name for label in order if findings[label].suspect],
            findings=[findings[label] for label in order],
            limits=limits,
            accuracy=examination.accuracy,
            search_images=len(subject.search),
            classes=list(subject.classes),
            image_shape=list(subject.search.shape),
            # Results are passed around, so they name files without their folders.
            model=Path(scenario.model.name).name,
            model_digest=digest_arrays(to_arrays(subject.model)),
            data=Path(scenario.data.source).name,
            seed=scenario.seed,
            warnings=list(subject.warnings),
            seconds=stopwatch.total,
            environment=environment(),
        )
        arrays = {name: values.cpu().numpy() for name, values in vars(triggers).items()}
        write_arrays(folder.path / TRIGGERS_FILE, arrays)
        write_bytes(folder.gallery_file, draw_triggers(examination, order[:CLASSES_SHOWN]))
        write_json(folder.result_file, result.model_dump(mode="json"))
        write_report(folder.path)
    return result
