"""`pqslice run`."""

from pathlib import Path
from typing import Annotated

import typer

from pqslice.controller.cli.foreground import run_until_signalled
from pqslice.controller.cli.options import Config, LogFormat, LogLevel, RunDir, StateDir
from pqslice.controller.cli.output import examples
from pqslice.controller.runtime import logs, requirements, settings

app = typer.Typer()


@app.command(epilog=examples("sudo pqslice run", "sudo pqslice run --metrics-listen 127.0.0.1:9471 --log-format json"))
def run(
    metrics_listen: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS[:PORT]", help="Serve this node's /metrics here. Requests need no token."),
    ] = None,
    ovs_run_dir: Annotated[
        Path | None, typer.Option(help="The directory of Open vSwitch's sockets. Default: /var/run/openvswitch.")
    ] = None,
    config: Config = None,
    state_dir: StateDir = None,
    run_dir: RunDir = None,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Run this node's controller.

    Traffic keeps flowing while the controller is stopped.
    """
    requirements.require_root("the controller")
    requirements.require_tools("ovs-ofctl", "nft", "ip", "tc")
    from pqslice.controller.agent.daemon import Agent
    from pqslice.controller.protocol.base import build_schemas

    node_settings = settings.load(
        config,
        metrics_listen=metrics_listen,
        log_level=log_level,
        log_format=log_format,
        state_dir=state_dir,
        run_dir=run_dir,
        ovs_run_dir=ovs_run_dir,
    )
    logs.configure_logging(node_settings)
    build_schemas()
    run_until_signalled(Agent(node_settings).run())
