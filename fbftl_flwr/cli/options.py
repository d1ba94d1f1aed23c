"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ScenarioFile = Annotated[
    str | None,
    Argument(help="A TOML file or an experiment's name. Default: a small audit on digits."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting; repeatable.")
]
Out = Annotated[Path | None, Option(help="An empty folder. Default: a new one under runs/.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out.")]
Address = Annotated[str, Option(metavar="HOST:PORT", help="The server's address.")]
TokenFile = Annotated[
    Path | None, Option(help="A file that holds a secret token. Default on loopback: your own.")
]
Insecure = Annotated[
    bool, Option("--insecure", help="Allow an address other than loopback without TLS.")
]
Require = Annotated[
    list[str] | None,
    Option(
        "--require",
        metavar="'FIGURE<=LIMIT'",
        help="Exit with 3 unless this holds, as in 'success<=0.1' or 'accuracy>=0.9'; repeatable.",
    ),
]
AsJson = Annotated[
    bool, Option("--json", help="Print the result as JSON, and all else to standard error.")
]
