"""The tests' commands draw no charts, which take longer than a small run, unless they are asked
for figures. A test that wants them starts its command without this folder on PYTHONPATH."""

import sys
from types import SimpleNamespace

if "--figures" not in sys.orig_argv:
    blank = SimpleNamespace(as_inline=lambda chart: ("", []), as_file=None)
    sys.modules["fbftl_flwr.report.charts.rendering"] = blank
