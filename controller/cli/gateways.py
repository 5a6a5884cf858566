"""`pqslice gateway` and `pqslice ppk`."""

from collections.abc import Iterable
from typing import Any

import typer

from pqslice.controller.cli.output import table

app = typer.Typer()


def as_table(items: Iterable[dict[str, Any]]) -> None:
    keys = ["slice", "name", "node", "state", "reason"]
    table(keys, ([each.get(key) for key in keys] for each in items))
