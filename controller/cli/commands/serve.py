"""`pqslice init` and `pqslice serve`."""

from pathlib import Path
from typing import Annotated

import typer

from pqslice.controller.cli.foreground import run_until_signalled
from pqslice.controller.cli.options import (
    Advertise,
    Config,
    LogFormat,
    LogLevel,
    RunDir,
    StateDir,
    parse_advertised_address,
)
from pqslice.controller.cli.output import examples, print_result
from pqslice.controller.runtime import logs, settings

app = typer.Typer()


@app.command(epilog=examples("sudo pqslice init --advertise 192.0.2.10"))
def init(advertise: Advertise, config: Config = None, state_dir: StateDir = None) -> None:
    """Create a deployment's CA, store and first admin token.

    Run this on the first server, before `pqslice serve`.
    """
    import asyncio

    from pqslice.controller.server.pki.deployment import Deployment

    deployment = Deployment(settings.load(config, state_dir=state_dir).server_dir)
    changed = asyncio.run(deployment.create(parse_advertised_address(advertise)))
    if changed:
        message = (
            f"Made a deployment in {deployment.directory}. Next, run `pqslice serve`.\n"
            f"The admin token is in {deployment.admin_token_file}.\n"
            f"The server does not need {deployment.root_file}; move it somewhere safe."
        )
    else:
        message = "This deployment exists already. Nothing was changed."
    document = {
        "changed": changed,
        "token_file": str(deployment.admin_token_file),
        "root_file": str(deployment.root_file),
    }
    print_result(document, message)


@app.command(
    epilog=examples("sudo pqslice serve", "sudo pqslice serve --listen 0.0.0.0 --tls-cert api.crt --tls-key api.key")
)
def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="ADDRESS[:PORT]", help="Where the API listens. Default: 127.0.0.1:8470.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="The API's HTTPS certificate. Required unless the API listens on loopback.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The private key of the HTTPS certificate.")] = None,
    tls_key_exchange: Annotated[
        str | None,
        typer.Option(metavar="MODE", help="require-hybrid refuses clients without ML-KEM. Default: prefer-hybrid."),
    ] = None,
    config: Config = None,
    state_dir: StateDir = None,
    run_dir: RunDir = None,
    log_level: LogLevel = None,
    log_format: LogFormat = None,
) -> None:
    """Run the server, with its API and dashboard."""
    from pqslice.controller.protocol.base import build_schemas
    from pqslice.controller.server import main

    server_settings = settings.load(
        config,
        listen=listen,
        state_dir=state_dir,
        run_dir=run_dir,
        log_level=log_level,
        log_format=log_format,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_key_exchange=tls_key_exchange,
    )
    logs.configure_logging(server_settings)
    build_schemas()
    run_until_signalled(main.serve(server_settings))
