"""The performance page's tables, from `benchmarks/results`."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.figures import span
from fbftl_flwr.report.formats import markdown_rows

RESULTS = Path(__file__).parents[1] / "benchmarks" / "results"
SCANNED_SETS = {
    "evaluation": "CIFAR-10 and Fashion-MNIST",
    "two-classes": "Two classes of Fashion-MNIST",
}
OTHER_BACKDOORS = {
    "moving": "A 5x5 patch in a new place on each image",
    "large": "A 10x10 patch",
    "blended": "Noise blended into the whole image at 15%",
    "warp": "A slight warp",
    "one-source": "A patch that works on one class only",
    "all-to-all": "A patch that sends each class to the next",
}


def _rows(name: str) -> list[dict]:
    return json.loads((RESULTS / f"{name}.json").read_text())["rows"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time(spread: dict, scale: float = 1) -> str:
    median, low, high = (_number(scale * spread[key]) for key in ("median", "low", "high"))
    return median if spread["n"] == 1 else f"{median} ({low}-{high})"


def _times(slow: float, fast: float) -> str:
    return f"{slow / fast:.1f}x" if slow < 20 * fast else f"{slow / fast:.0f}x"


def _ratio(slow: dict | None, fast: dict) -> str:
    return "" if slow is None else _times(slow["median"], fast["median"])


def _gigabytes(row: dict) -> str:
    return f"{row['peak_mb'] / 1024:.1f}"


def suspicion() -> str:
    cases: dict[tuple[str, str], dict] = {}
    for row in _rows("suspicion"):
        cases.setdefault((row["data"], row["partition"]), {})[row["attack"]] = row
    rows = []
    for case, by_attack in cases.items():
        found = [sum(row["found"]) for row in by_attack.values()]
        wronged = sum(sum(row["wronged"]) for row in by_attack.values())
        twins = [sum(by_attack[attack]["twin_wronged"]) for attack in ("square", "alie")]
        rows.append([*case, *map(str, [*found, wronged, *twins])])
    header = ["Data", "Split", *(f"`{attack}` found, of 20" for attack in by_attack)]
    header += ["Honest accused beside them, of 240"]
    header += [f"With no attackers ({rule}), of 100" for rule in ("mean", "median")]
    return markdown_rows(header, rows)


def frozen() -> str:
    ours, plain = _rows("frozen")
    thirty = 30 * plain["round_seconds"]["median"]
    warm, cold = ours["warm_seconds"], ours["cold_seconds"]
    rows = [
        ["Plain Flower app", f"{thirty:,.0f}, from 3 rounds", ""],
        ["Ours, empty cache", _number(cold), f"**{_times(thirty, cold)}**"],
        ["Ours, warm", _time(warm), f"**{_times(thirty, warm['median'])}**"],
    ]
    for row, side in zip(rows, (plain, ours, ours), strict=True):
        row += [_time(side["round_seconds"]), f"{side['accuracy_at_3']:.1%}", _gigabytes(side)]
    header = ["", "30 rounds, s", "Ratio", "A round, s", "Accuracy at round 3", "Peak GB"]
    return markdown_rows(header, rows)


def lenet() -> str:
    measured, rows = _rows("lenet"), []
    for peer in (row for row in measured if not row["side"].startswith("ours")):
        for row in [peer, *(r for r in measured if r["model"] == peer["model"] and r is not peer)]:
            ratio = "" if row is peer else _ratio(peer["round_seconds"], row["round_seconds"])
            figures = [
                _time(row["round_seconds"]),
                ratio,
                f"{row['accuracy']:.1%}",
                _gigabytes(row),
            ]
            rows.append([row["model"], row["side"], *figures])
    header = ["Model", "", "A round, s", "Ratio", "Accuracy at round 4", "Peak GB"]
    return markdown_rows(header, rows)


def byzantine() -> str:
    measured, rows = _rows("byzantine"), []
    peers = {row["model"]: row["seconds"] for row in measured if row["side"] == "ByzFL"}
    for row in measured:
        accuracy = "{mean:.1%} ({min:.1%}-{max:.1%})".format(**row["accuracy"])
        ratio = _times(peers[row["model"]], row["seconds"]) if row["side"] != "ByzFL" else ""
        rows.append([row["model"], row["side"], _number(row["seconds"]), ratio, accuracy])
    return markdown_rows(["Model", "", "The grid, s", "Ratio", "Accuracy of its four cells"], rows)


def triggers() -> str:
    measured = {row["matching"]: row for row in _rows("triggers")}
    speeds = {
        k: r["success"]["rate"] * r["success"]["n"] / r["seconds"] for k, r in measured.items()
    }
    rows = [
        [
            f"`{name}`",
            "{rate:.1%} ({low:.1%}-{high:.1%}) of {n}".format(**row["success"]),
            *(_number(row["seconds"]), _number(speeds[name])),
            _times(speeds[name], speeds["all-image"]),
        ]
        for name, row in measured.items()
    ]
    return markdown_rows(
        ["`attack.matching`", "Success", "Seconds", "Successes a second", "Ratio"], rows
    )


def backbone() -> str:
    measured, rows = _rows("backbone"), []
    for *works, limit in (measured[:3], measured[3:]):
        peak, dtype = (
            limit["flops"] / limit["ours"]["median"],
            limit["dtype"].removeprefix("torch."),
        )
        for row in works:
            speed = row["flops"] / row["ours"]["median"]
            # PyTorch's float32 product is slower on this processor than its convolutions.
            share = f", {speed / peak:.0%} of the limit" if speed < peak else ""
            times = [_time(row["eager"]), _time(row["ours"]), _ratio(row["eager"], row["ours"])]
            rate = _number(row["images"] / row["ours"]["median"])
            rows.append([f"{row['work']}, {dtype}", *times, rate, f"{speed / 1e9:.0f}{share}"])
    header = [
        "512 images",
        "Eager, s",
        "Ours, s",
        "Ratio",
        "Images a second",
        "GFLOP/s",
    ]
    return markdown_rows(header, rows)


def _size(row: dict) -> str:
    return f"{row['clients']:,} x {row['values'] / 1e6:g}M"


def aggregation(only: Mapping[str, Collection[str]]) -> str:
    measured = [row for row in _rows("aggregation") if _size(row) in only["size"]]
    order = list(dict.fromkeys(row["rule"] for row in measured))
    rows = [
        [
            *(row["rule"], _size(row), _time(row["ours"], 1000)),
            *(_ratio(row.get(peer), row["ours"]) for peer in ("flower", "byzfl")),
            _ratio(row["ours"], row["one_read"]),
        ]
        for row in sorted(measured, key=lambda row: order.index(row["rule"]))
    ]
    header = [
        "Rule",
        "Clients x values",
        "Ours, ms",
        "Beside Flower",
        "Beside ByzFL",
        "Times one read",
    ]
    return markdown_rows(header, rows)


def scale() -> str:
    measured = _rows("scale")
    smallest = {row["interface"]: row["ms_a_message"] for row in reversed(measured)}
    rows = [
        [
            *(f"`{row['interface']}`", f"{row['clients']:,}", str(row["sampled"])),
            *(_time(row["ms_a_message"]), _ratio(row["ms_a_message"], smallest[row["interface"]])),
            _gigabytes(row),
        ]
        for row in measured
    ]
    return markdown_rows(
        ["", "Clients", "Sampled", "A message, ms", "Beside 10 clients", "Peak GB"], rows
    )


def transport() -> str:
    rows = [
        [r["payload"], f"{r['bytes'] / 1e6:.1f}", _time(r["seconds"])] for r in _rows("transport")
    ]
    return markdown_rows(["ResNet-18's", "MB each way", "A round, s"], rows)


def images() -> str:
    rows = [
        [
            *(f"{row['images']:,}", _number(row["cold_seconds"]), _number(row["warm_seconds"])),
            _gigabytes({"peak_mb": max(row["cold_peak_mb"], row["warm_peak_mb"])}),
        ]
        for row in _rows("images")
    ]
    return markdown_rows(["Images", "Empty cache, s", "Warm, s", "Peak GB"], rows)


def scan() -> str:
    def share(hits: list[bool]) -> str:
        rate = wilson(sum(hits), len(hits))
        return f"{sum(hits)} of {rate.n} ({span((rate.low, rate.high))}%)"

    rows = []
    for name, title in SCANNED_SETS.items():
        measured = _rows(f"scan-{name}")
        clean = [row for row in measured if row["backdoor"] == "none"]
        planted = [row for row in measured if row["backdoor"] != "none"]
        named = [row["target"] in (row["suspects"] or ()) for row in planted]
        wrong = [bool({*(row["suspects"] or ())} - {row["target"]}) for row in planted]
        rows.append(
            [
                *(title, _range(measured, "accuracy"), _range(planted, "success")),
                *(share(named), f"{sum(wrong)} of {len(wrong)}"),
                share([bool(row["suspects"]) for row in clean]),
            ]
        )
    header = ["Models", "Accuracy", "Backdoors' real success", "Right class named"]
    return markdown_rows([*header, "A wrong class named", "Clean models accused"], rows)


def scan_others() -> str:
    def outcome(row: dict) -> str:
        named = "missed" if not row["suspects"] else "wrong class"
        found = "found" if row["target"] in (row["suspects"] or ()) else named
        return f"{found} ({row['success']:.0%})"

    measured = _rows("scan-others")
    rows = [
        [title, *(outcome(row) for row in measured if row["backdoor"] == kind)]
        for kind, title in OTHER_BACKDOORS.items()
    ]
    return markdown_rows(["Backdoor", "Outcome"], rows)


def _range(rows: list[dict], key: str) -> str:
    values = [row[key] for row in rows]
    return f"{span((min(values), max(values)))}%"


def interfaces() -> str:
    measured = _rows("interfaces")
    audits = [
        [row["interface"], _time(row["cold"]), _time(row["warm"]), _gigabytes(row)]
        for row in measured
        if "interface" in row
    ]
    answers = [[f"`{row['work']}`", _time(row["seconds"])] for row in measured if "work" in row]
    first = markdown_rows(["Default audit", "Empty cache, s", "Warm, s", "Peak GB"], audits)
    return first + "\n" + markdown_rows(["Help, and rejected scenarios", "Seconds"], answers)


def routes() -> str:
    rows = [
        [
            *(row["route"], _time(row["audit"])),
            *(
                cell
                for app in ("empty", "empty_with_torch")
                for cell in (_time(row[app]), _ratio(row["audit"], row[app]))
            ),
        ]
        for row in _rows("routes")
    ]
    header = [
        "Route",
        "Warm audit, s",
        "Empty app, s",
        "Ratio",
        "Importing PyTorch too, s",
        "Ratio",
    ]
    return markdown_rows(header, rows)


def defences() -> str:
    rows = [
        [
            *(row["model"], _time(row["plain"]), _time(row["robust"])),
            _ratio(row["robust"], row["plain"]),
            *(_time(row["backbone"], 1000), _time(row["detector"], 1000)),
        ]
        for row in _rows("defences")
    ]
    epochs = ["Plain epoch, s", "Robust epoch, s", "Ratio"]
    return markdown_rows(["256 images", *epochs, "Backbone, ms", "Detector, ms"], rows)


def sweep() -> str:
    rows = [[str(row["cells"]), _number(row["seconds"]), _gigabytes(row)] for row in _rows("sweep")]
    return markdown_rows(["Cells", "Seconds", "Peak GB"], rows)


def app() -> str:
    rows = [
        [row["app"], *(_number(row[f"{key}_seconds"]) for key in ("flwr_run", "audit", "app"))]
        for row in _rows("app")
    ]
    header = ["App", "One `flwr run`, s", "`fbftl audit`, s", "Of that, in the app's rounds, s"]
    return markdown_rows(header, rows)


def growth() -> str:
    measured = _rows("growth")
    rows = [
        [
            *(small["work"], f"{small['size']:,} / {large['size']:,}"),
            *(
                " / ".join(_number(row[key]) for row in (small, large) if key in row)
                for key in ("seconds", "python_seconds")
            ),
            " / ".join(map(_gigabytes, (small, large))),
        ]
        for small, large in zip(measured[::2], measured[1::2], strict=True)
    ]
    return markdown_rows(["What grows", "How many", "Command, s", "Python, s", "Peak GB"], rows)
