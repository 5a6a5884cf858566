"""`pqslice bench`."""

from pathlib import Path
from typing import Annotated

import typer

from pqslice.common.errors import BadInput
from pqslice.controller.cli.lab import Backend, BackendOption
from pqslice.controller.cli.output import examples, progress, say, show, table
from pqslice.controller.topology.units import parse_rate

app = typer.Typer(name="bench", help="Measure this machine, in a lab of the benchmark's own.")

Quick = Annotated[bool, typer.Option("--quick", help="One short round.")]


def _effort(quick: bool) -> tuple[int, int]:
    """Seconds for each run, and rounds."""
    return (2, 1) if quick else (4, 5)


@app.command(
    epilog=examples("sudo pqslice bench throughput", "sudo pqslice bench throughput --quick --mtu 9000 --json")
)
def throughput(
    quick: Quick = False,
    mtu: Annotated[int, typer.Option(min=1280, max=9216, help="Of the underlay.")] = 1500,
    backend: BackendOption = Backend.AUTO,
) -> None:
    """TCP through a slice, interleaved with the same Open vSwitch in clear."""
    from pqslice.lab.bench.throughput import measure

    with progress("starting") as update:
        result = measure(mtu, backend.value, *_effort(quick), update)

    def for_people() -> None:
        say(f"TCP on the {result['backend']} backend, MTU {mtu}, {result['machine']['cores']} cores; medians.\n")
        keys = ["wire", "streams", "clear_gbit", "slice_gbit", "ratio"]
        table(
            ["wire", "streams", "clear Gbit/s", "slice Gbit/s", "ratio"],
            ([row[key] for key in keys] for row in result["results"]),
        )

    show(result, for_people)


@app.command(epilog=examples("sudo pqslice bench bandwidth", "sudo pqslice bench bandwidth --quick --capacity 100M"))
def bandwidth(
    quick: Quick = False,
    capacity: Annotated[str, typer.Option(metavar="RATE", help="Of the link, from 10M to 2G.")] = "1G",
    backend: BackendOption = Backend.AUTO,
) -> None:
    """A guarantee of 30% of a link under UDP floods, the same without one, and a `max` of 20%."""
    from pqslice.lab.bench.bandwidth import measure

    try:
        rate = parse_rate(capacity)
    except ValueError as error:
        raise BadInput(f"--capacity: {error}") from None
    if not 10**7 <= rate <= 2 * 10**9:
        raise BadInput("--capacity is from 10M to 2G")
    with progress("starting") as update:
        result = measure(rate, backend.value, *_effort(quick), update)
    show(
        result,
        lambda: table(
            ["case", "target Mbit/s", "got Mbit/s", "ratio"], (list(row.values()) for row in result["results"])
        ),
    )


@app.command(epilog=examples("sudo pqslice bench keys", "sudo pqslice bench keys --quick --json"))
def keys(quick: Quick = False, backend: BackendOption = Backend.AUTO) -> None:
    """Key 100 and 1,000 tunnels, and rekey them under traffic, beside strongSwan's child SAs."""
    from pqslice.lab.bench.keys import measure

    with progress("starting") as update:
        result = measure([100] if quick else [100, 1000], backend.value, 1 if quick else 3, update)

    def for_people() -> None:
        columns = ["tunnels", "keyed_by", "up_seconds", "rekey_seconds", "memory_mb", "frames", "lost"]
        table(
            [each.replace("_", " ") for each in columns],
            ([row.get(key) for key in columns] for row in result["results"]),
        )
        for each in result["missing"]:
            say(f"Missing: {each}")

    show(result, for_people)


@app.command(epilog=examples("sudo pqslice bench scale", "sudo pqslice bench scale --quick --json"))
def scale(quick: Quick = False, backend: BackendOption = Backend.AUTO) -> None:
    """A controller's time, memory and idle load at 100 and 1,000 tunnels, and the cost of one more slice."""
    from pqslice.lab.bench.scale import measure

    with progress("starting") as update:
        effort = (5, 4) if quick else (21, 120)  # additions, and seconds of idling
        result = measure([100, 1000], backend.value, *effort, update)
    growth = {key: f"{ratio} times" for key, ratio in result["growth"].items()}
    columns = list(result["results"][0])
    rows = ([row.get(key) for key in columns] for row in [*result["results"], growth])
    show(result, lambda: table([each.replace("_", " ") for each in columns], rows))


@app.command(
    epilog=examples(
        "pqslice bench pqc --html pqc.html",
        "pqslice bench pqc --label arm --json > arm.json",
        "pqslice bench pqc host.json arm.json --html both.html",
    )
)
def pqc(
    saved: Annotated[
        list[Path] | None, typer.Argument(metavar="[REPORT]...", help="Show these side by side, and measure nothing.")
    ] = None,
    quick: Quick = False,
    label: Annotated[str | None, typer.Option(help="This machine's name in the report. Default: the host's.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")] = None,
) -> None:
    """Every algorithm's speed and sizes beside the classical ones, and a channel for each identity. No root."""
    import socket

    from pqslice.lab.bench import pqc_results, report

    if saved and (quick or label):
        raise BadInput("--quick and --label are for measuring; leave them out, or name no report")
    if len(saved or ()) > len(report.MARKS):
        raise BadInput(f"at most {len(report.MARKS)} reports fit side by side; name fewer")
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise BadInput("cannot be written; give --html a file in a directory that exists", str(html))
    reports = [pqc_results.Results.read(file) for file in saved or ()]
    if not reports:
        from pqslice.lab.bench.pqc import measure

        with progress("starting") as update:
            effort = (0.005, 1, 1) if quick else (0.1, 7, 15)  # seconds a round, rounds, and handshakes
            reports = [measure(label or socket.gethostname(), *effort, update)]
    if html:
        html.write_text(report.page(reports), encoding="utf-8")

    def for_people() -> None:
        say("\n".join(map(pqc_results.describe, reports)))
        for section in pqc_results.sections(reports):
            say(f"\n{section.title}")
            table(*pqc_results.cells(section, reports))
        say("\n".join(["", *pqc_results.NOTES]))

    documents = [each.model_dump(mode="json") for each in reports]
    show({"reports": documents} if saved else documents[0], for_people)
