"""What a run prints when it ends."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from fbftl_flwr.methods.stages import AGGREGATOR
from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.figures import percent, signed_points, with_interval
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.patch_proof import patch_sentences
from fbftl_flwr.report.runs import Run, find_runs
from fbftl_flwr.report.tables import controls_table
from fbftl_flwr.report.timeline import attack_window, timeline_sentences, window_words
from fbftl_flwr.report.vote_proof import vote_sentences
from fbftl_flwr.store.result import Result, Suspicion

WIDTH = 88
FAULTS_SHOWN = 5
SUSPECTS_SHOWN = 10


def summarise(path: Path) -> str:
    run = Run.read(path)
    result, exposure = run.result, finding(group_runs([run]))[0]
    notes = [*timeline_sentences(result, run.rounds), *details(result), *problems(result)]
    lines = [
        *(textwrap.fill(exposure, WIDTH), "", as_text(controls_table(result)), ""),
        *(textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in notes),
        f"Results are in {path} ({result.seconds.total:.1f} s); open report.html there.",
    ]
    return printable(lines)


def summarise_folder(path: Path) -> str:
    runs, unfinished = find_runs(path)
    sentences = finding(group_runs(runs), len(unfinished))
    return printable([textwrap.fill(" ".join(sentences), WIDTH), f"Open {path / 'report.html'}"])


def printable(lines: Sequence[str]) -> str:
    """Class names come from files, and must not be able to drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in "\n".join(lines))


def as_text(table: Table) -> str:
    rows: Sequence[Sequence[str]] = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([*lines, table.caption])


def details(result: Result) -> Iterator[str]:
    trigger, rule, sieve = result.trigger, result.aggregation, result.filter
    yield from patch_sentences(result)
    if (
        (effects := result.effects)
        and (added := effects.success)
        and result.attackers
        and added.p is not None
    ):
        yield (
            f"Poisoning sent {added.gained:,} more triggered {result.inputs} to the target and "
            f"{added.lost:,} away from it (p = {added.p:.2g})."
        )
    yield from vote_sentences(result)
    if app := result.app:
        yield f"The app {app.name} ran {result.scenario['rounds']} rounds of {app.strategy}."
        if app.attackers_trained_on:
            yield (
                f"Its training loop took {app.poisoned_trained_on:,} poisoned samples, of the "
                f"{app.attackers_trained_on:,} that the attackers trained on."
            )
        yield from app.notes
    if result.head == "given":
        yield "The model keeps the trained head of its weights."
    elif result.head == "new":
        yield "The model has a new head, which is not part of the given network or weights."
    if effects and result.scenario["rounds"]:
        gain = signed_points(effects.federation)
        yield f"With no attackers, federating adds {gain} points of accuracy."
    if trigger and trigger.mask_coverage is not None:
        flat = f" Flat heat maps: {trigger.flat_maps}." if trigger.flat_maps else ""
        yield (
            f"Masks cover {percent(trigger.mask_coverage)} of an image; noise in them succeeds on "
            f"{with_interval(trigger.noise_success)}.{flat}"
        )
    elif trigger and trigger.noise_success:
        yield f"Random words in the same places succeed on {with_interval(trigger.noise_success)}."
    if trigger and trigger.lpips is not None:
        yield f"The triggers' mean LPIPS ({trigger.lpips_network}) is {trigger.lpips:.4f}."
    if sieve:
        counts = sieve.confusion
        yield (
            f"The filter dropped {counts.poisoned_dropped:,} of "
            f"{counts.poisoned_dropped + counts.poisoned_kept:,} poisoned samples and "
            f"{counts.clean_dropped:,} of {counts.clean_dropped + counts.clean_kept:,} clean ones: "
            f"precision {percent(sieve.precision)}, recall {percent(sieve.recall)}."
        )
        if counts.poisoned_kept and result.scenario["attack"]["owns"] == "client":
            yield "The attackers own their clients and skipped the filter (attack.owns=client)."
    if repair := result.repair:
        before = repair.success_before
        success = f" and success {with_interval(before.attacked)}" if before else ""
        yield (
            f"Before the repair, accuracy was {percent(repair.accuracies_before.attacked)}"
            f"{success}. With no attackers, repairing adds "
            f"{signed_points(repair.accuracy_change)} points of accuracy."
        )
    if eraser := result.eraser:
        caught = eraser.triggered_flagged
        triggered = f" and {percent(caught)} of triggered ones" if caught else ""
        yield f"The eraser flagged {percent(eraser.clean_flagged)} of clean test images{triggered}."
    if result.knowledge:
        seen = "the honest updates" if result.knowledge == "full" else "only their own updates"
        tried = ", and tried theirs on a copy of the rule" * bool(result.knew_rule)
        yield f"The attackers saw {seen} (attack.knowledge={result.knowledge}){tried}."
    if trigger and (trigger.knew_defences or (result.adaptive and not result.knew_rule)):
        yield (
            "The attacker knew every defence. Earlier rounds and the gallery show its triggers for "
            "the pre-trained model; it then retried those that failed on each final model."
        )
    defense = result.scenario["defense"]
    has_rule = defense["aggregator"] != AGGREGATOR.off or defense.get("preaggregation")
    if has_rule and result.scenario["rounds"]:
        told = "" if rule.told_attackers is None else f", told of {rule.told_attackers} attackers,"
        when = f"In {window_words(window)}, the" if (window := attack_window(result)) else "The"
        honest = percent(rule.honest_turned_away)
        text = f"{when} aggregator{told} turned away {honest} of honest updates"
        if rule.attackers_share is not None:
            text += (
                f" and {percent(rule.attackers_turned_away)} of attackers', who had "
                f"{percent(rule.attackers_share)} of the weight"
            )
        yield f"{text}."
        if rule.attackers_turned_away == 1:
            yield (
                "That is no all-clear: an update with no weight can still move a median or a "
                "clipping bound, and decide which honest updates are kept."
            )
    if result.suspicion:
        yield _suspects(result.suspicion, result.attackers)


def _suspects(suspicion: Suspicion, attackers: set[int]) -> str:
    suspects = suspicion.suspects
    text = "No client is a suspect, which is not an all-clear."
    if suspects:
        more = f" and {len(suspects) - SUSPECTS_SHOWN} more" * (len(suspects) > SUSPECTS_SHOWN)
        names = ", ".join(map(str, sorted(suspects[:SUSPECTS_SHOWN])))
        text = f"Suspect clients (evidence, not proof): {names}{more}."
    if attackers:
        found = len(attackers.intersection(suspects))
        text += (
            f" The score finds {found} of {len(attackers)} attackers. Honest clients accused: "
            f"{len(suspects) - found}, and {len(suspicion.twin_suspects)} with no attackers."
        )
    return text


def problems(result: Result) -> Iterator[str]:
    rounds: dict[tuple[int, str], set[int]] = {}
    for fault in result.faults:
        rounds.setdefault((fault.client, fault.reason), set()).add(fault.round)
    for (client, reason), numbers in list(rounds.items())[:FAULTS_SHOWN]:
        more = f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        yield f"Fault: client {client}, round {min(numbers)}{more}: {reason}"
    if len(rounds) > FAULTS_SHOWN:
        yield f"Fault: {len(rounds) - FAULTS_SHOWN} more are listed in result.json"
    if result.ignored_settings:
        yield f"Warning: nothing in this run reads {', '.join(result.ignored_settings)}."
    headline = result.verdict and result.verdict.reason
    yield from (f"Warning: {warning}" for warning in result.warnings if warning != headline)
