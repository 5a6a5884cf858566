"""What the health modules share: the result of assessing one thing, and the making of warnings.

The codes, severities and fixes of the warnings are in `protocol/warning_codes.py`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pqslice.common.errors import printable
from pqslice.controller.protocol.base import HealthState
from pqslice.controller.protocol.warning_codes import Severity, WarningCode, warning_info
from pqslice.controller.server.health.status import Alert

MAX_MESSAGE_LENGTH = 500
MAX_NAMES_LISTED = 10

_DIRECTORIES_OF_PATH = re.compile(r"(?<![\w/.:])/(?:[\w.@+-]+/)+")


@dataclass(frozen=True)
class Health:
    """The health of one node, tunnel, port or IKEv2 gateway."""

    state: HealthState
    reason: str | None = None  # why the state is not `up`
    code: str | None = None  # the warning to raise; None if there is no problem, or another warning covers it
    nodes: Sequence[str] = ()  # for a part of a slice, the nodes that the part is on
    detail: str | None = None  # for the warning `no_channel`, why there is none
    unknown_since: datetime | None = None  # set while no node reports on it

    @property
    def is_down(self) -> bool:
        return self.state == "down"


def make_warning(
    code: str,
    message: str,
    nodes: Sequence[str] = (),
    *,
    severity: Literal["warning", "error"] = "warning",
    slice_name: str | None = None,
    gateway: str = "",
) -> Alert:
    """Makes a warning, with the fix that the registry has for its code.

    `severity` counts only for a code whose severity the registry does not fix. `gateway` is an IKEv2 gateway's
    SLICE/NAME. A tenant sees only the warnings whose `slice_name` is one of its slices.
    """
    info = warning_info(code)
    if info.severity is not Severity.ERROR_IF_DOWN:
        severity = info.severity.value
    first_node = nodes[0] if nodes else ""
    return Alert(
        code=code,
        severity=severity,
        message=sanitize_for_tenant(message) if slice_name else sanitize(message),
        fix=info.fix.format(node=first_node, gateway=gateway),
        nodes=list(nodes),
        slice=slice_name,
    )


def severity_for(is_down: bool) -> Literal["warning", "error"]:
    """The severity of a warning that is an error only while its node or tunnel is down."""
    return "error" if is_down else "warning"


def code_from_node(reported_code: str) -> str:
    """Returns the code under which status shows a condition that a node has reported.

    A node may not raise one of the server's warnings, because an admin might follow that warning's advice. A code that
    this server does not know is shown as it is, since it has no advice of its own.
    """
    if reported_code and warning_info(reported_code).raised_by_node:
        return reported_code
    return WarningCode.INVALID_CODE


def sanitize(text: str | None) -> str:
    """Makes text from a node or from OVN safe to show in a terminal or on a page, and limits its length."""
    return printable(text or "", MAX_MESSAGE_LENGTH)


def sanitize_for_tenant(text: str | None) -> str:
    """Like `sanitize`, for a text about a slice, which its tenant may read. A node's paths shrink to file names."""
    return _DIRECTORIES_OF_PATH.sub("", sanitize(text)) if text else ""


def list_names(names: Sequence[str]) -> str:
    """Joins the first few names with commas, and counts the rest."""
    listed = ", ".join(names[:MAX_NAMES_LISTED])
    omitted = len(names) - MAX_NAMES_LISTED
    return f"{listed} and {omitted} more" if omitted > 0 else listed
