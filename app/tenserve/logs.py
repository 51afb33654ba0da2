"""Log lines for a terminal, or JSON for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

_COLOURS = {logging.WARNING: "\x1b[33m", logging.ERROR: "\x1b[31m", logging.CRITICAL: "\x1b[31m"}
_STANDARD_FIELDS = {*logging.makeLogRecord({}).__dict__, "message", "asctime", "color_message"}


def printable(text: str) -> str:
    """`text` with newlines, terminal escapes and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower():7}"
        if record.levelno in _COLOURS and sys.stderr.isatty():
            level = f"{_COLOURS[record.levelno]}{level}\x1b[0m"
        line = f"{self.formatTime(record, '%H:%M:%S')} {level} {printable(record.getMessage())}"
        if request_id := getattr(record, "request_id", None):
            line += f" [{request_id}]"
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n    ".join([line, *map(printable, trace)])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logging(level: str, form: str) -> None:
    """Send the service's and the engine's lines, and other libraries' warnings, to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("tenserve", "tenserve_engine"):
        logging.getLogger(name).setLevel(level.upper())
