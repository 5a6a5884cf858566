"""What a node's gateway daemon tells its controller, and the controller the server."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel


class GatewayReport(BaseModel):
    problem: str = ""
    demand_met: int = 0


def read(run_dir: Path) -> Mapping[str, GatewayReport]:
    """By port. Empty while the daemon is not running."""
    return {}
