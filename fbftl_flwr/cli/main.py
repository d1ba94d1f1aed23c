"""The entry point: logging, errors and the way out."""

import atexit
import io
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer
import typer.core

from fbftl_flwr.cli import auditing, deploying, inspecting, recommending, running, scanning
from fbftl_flwr.runtime.errors import FbftlError, InputError, explaining_memory

# Otherwise Typer escapes the brackets of plain help for Rich, as in "\[default: local]".
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Measure how exposed a federated transfer-learning system is to backdoors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (running.run, running.sweep, running.report, running.export):
    app.command()(command)
app.command()(auditing.audit)
app.command()(scanning.scan)
app.command()(recommending.recommend)
app.command()(deploying.server)
app.command()(deploying.client)
app.command()(deploying.token)
app.command("list")(inspecting.list_methods)
app.command("cache")(inspecting.manage_cache)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fbftl {version('fbftl-flwr')} (Flower {version('flwr')})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1")
    # By default PyTorch's threads spin for each other, which on a busy machine is ten times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Huge pages for large tensors: faulting in small ones is a third of ConvNet's training time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # A class name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    sys.path.append(os.getcwd())  # So that import paths find the user's own packages.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = logging.getLogger("fbftl_flwr")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.DEBUG if os.environ.get("FBFTL_DEBUG") else logging.INFO)
    log.propagate = False
    status = 0
    try:
        with explaining_memory():
            app(prog_name="fbftl")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except (FbftlError, OSError) as error:
        log.debug("", exc_info=True)
        print(f"Error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except Exception:
        log.exception("Error: something unexpected failed")
        status = 1
    _leave(status)


def _leave(status: int) -> NoReturn:
    """A normal exit would wait for every worker thread, and a hung client's never ends."""
    atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
