"""`fbftl list` and `fbftl cache`."""

import textwrap
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.runtime.errors import InputError


def list_methods() -> None:
    """Show the data sets, models, attacks, defences and experiments."""
    from fbftl_flwr.scenario.listing import listing
    from fbftl_flwr.scenario.loading import experiments, read_file

    for title, rows in listing().items():
        print(title)
        for row in rows:
            print(f"  {row.name:<18} {row.summary}")
            options = [k if value is None else f"{k}={value}" for k, value in row.options.items()]
            facts = {"Source": row.source, "Assumes": row.assumes, "Options": ", ".join(options)}
            for label, text in facts.items():
                if text:
                    print(textwrap.indent(textwrap.fill(f"{label}: {text}", 78), " " * 21))
        print()
    print("Experiments")
    for name, path in experiments().items():
        command = "sweep" if "sweep" in read_file(path)[0] else "run"
        about = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"  fbftl {command} {name}\n      {about}")


def manage_cache(
    kinds: Annotated[list[str] | None, Argument(help="Only these kinds of entry.")] = None,
    clear: Annotated[
        bool, Option("--clear", help="Delete the entries; downloads only if they are named.")
    ] = False,
) -> None:
    """Show what the cache holds, or clear it."""
    from fbftl_flwr.disk import cache

    if unknown := [kind for kind in kinds or () if kind not in cache.KINDS]:
        raise InputError(f"{unknown[0]} is not one of {', '.join(cache.KINDS)}")
    print(cache.root())
    for kind in kinds or cache.KINDS:
        # Downloads cannot be rebuilt offline.
        clearing = clear and (bool(kinds) or kind != "downloads")
        print(f"  {kind:<12}{cache.usage(kind) / 2**20:>10,.1f} MB{'  cleared' * clearing}")
        if clearing:
            cache.clear(kind)
