"""Formats the standard library's log records as text or as JSON, with structlog's renderers.

A JSON record has the keys `time`, `level` and `message`, then every `extra` field, and `trace` if there is a traceback.
A text record has the same in the same order:

    2027-01-01T12:00:00.000+00:00 info new keys slice=red peer=dpu-b epoch=7
"""

import logging
import traceback
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from structlog.processors import JSONRenderer, LogfmtRenderer

from pqslice.common.errors import printable

_MAX_TEXT_LENGTH = 2000  # of the message, and of each field, in a text record
_STANDARD_KEYS = ("time", "level", "message", "trace")
# Every other attribute of a record is an `extra` field. Another handler's formatter may have added the last two.
_RECORD_ATTRIBUTES = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime"])

_render_json = JSONRenderer()
_render_logfmt = LogfmtRenderer()


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return str(_render_json(None, "", _collect_fields(record)))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Escapes control characters, so that a peer's text cannot start a record of its own."""
        fields = _collect_fields(record)
        trace = fields.pop("trace", "")
        texts = {key: printable(str(value), _MAX_TEXT_LENGTH) for key, value in fields.items()}
        parts = [texts.pop("time"), texts.pop("level"), texts.pop("message")]
        if texts:
            parts.append(_render_logfmt(None, "", texts))
        # Only a traceback takes more lines. They are indented, because an exception's message may quote a peer.
        trace_lines = [f"  {printable(line, _MAX_TEXT_LENGTH)}" for line in trace.splitlines()]
        return "\n".join([" ".join(parts), *trace_lines])


def _collect_fields(record: logging.LogRecord) -> dict[str, Any]:
    """Returns everything that the record shows, in order."""
    time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    fields: dict[str, Any] = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
    for key, value in vars(record).items():
        if key not in _RECORD_ATTRIBUTES:
            name = f"extra_{key}" if key in _STANDARD_KEYS else key
            fields[name] = _to_json_value(value)
    if record.exc_info:
        fields["trace"] = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
    return fields


def _to_json_value(value: object) -> object:
    """Turns what JSON has no type for into its `str`. That never reveals a `Secret`, however deeply it is nested."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_json_value(item) for item in value]
    return str(value)
