"""One line a record on stderr, as text or JSON. `extra` fields such as slice and peer become keys."""

import json
import logging
from datetime import UTC, datetime

from pqslice.common.errors import printable
from pqslice.controller.settings import Settings

FIELDS = ("slice", "peer", "node", "actor", "revision", "epoch")


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {key: getattr(record, key) for key in FIELDS if hasattr(record, key)}
        level, message = record.levelname.lower(), record.getMessage()
        trace = {"trace": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields, **trace})
        line = " ".join([time, level, message, *(f"{key}={value}" for key, value in fields.items())])
        return "\n".join([printable(line, 2000), *trace.values()])


def start(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(settings.log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Only ours: a library's debug output may hold whole netlink messages, and with them keys.
    logging.getLogger("pqslice").setLevel(settings.log_level.upper())
