"""Parses rates, sizes and durations as people write them, and formats each in one canonical spelling."""

import functools
import re
from fractions import Fraction

from pqslice.common.errors import printable

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,12})?)"
_RATE = re.compile(rf"{_NUMBER} ?([kmgtp]?)(|b|bits?|bps|b/s|bits?/s|bytes?|bytes?/s)", re.IGNORECASE | re.ASCII)
_SIZE = re.compile(rf"{_NUMBER} ?(?:([kmgtp])(i?))?(|b|bytes?)", re.IGNORECASE | re.ASCII)
_DURATION_PART = re.compile(rf"{_NUMBER} ?([a-z]{{1,7}}) ?")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,5}}")

# From the largest to the smallest.
_DECIMAL_PREFIXES = {"p": 10**15, "t": 10**12, "g": 10**9, "m": 10**6, "k": 10**3, "": 1}
_BINARY_PREFIXES = {"p": 1 << 50, "t": 1 << 40, "g": 1 << 30, "m": 1 << 20, "k": 1 << 10}

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_SECONDS_BY_UNIT = {
    **dict.fromkeys(["w", "week", "weeks"], 7 * _DAY),
    **dict.fromkeys(["d", "day", "days"], _DAY),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], _HOUR),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], _MINUTE),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
}


def parse_rate(text: str) -> int:
    """Parses a rate like `10G` or `2.5 Gbps` into bit/s."""
    match = _RATE.fullmatch(text)
    if not match:
        raise ValueError(f"`{printable(text)}` is not a rate; write bit/s like 500M, 10G or 2.5Gbit")
    number, prefix, unit = match.groups()
    # A capital B means bytes. In text that is all capitals, such as 10GBPS, the unit is ambiguous.
    has_capital_b = unit.startswith("B") and not unit.lower().startswith("bit")
    if has_capital_b or unit.lower().startswith("byte"):
        raise ValueError(f"`{text}` could mean bytes or bits; rates are in bit/s, so write {number}{prefix}bit")
    return _require_whole(text, Fraction(number) * _DECIMAL_PREFIXES[prefix.lower()], "bit/s")


def parse_size(text: str) -> int:
    """Parses a size like `500GB` or `1TiB` into bytes."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"`{printable(text)}` is not a size; write bytes like 500GB, 64TB or 1TiB")
    number, prefix, binary_mark, unit = match.groups("")
    if unit == "b" and prefix.isupper():
        raise ValueError(f"`{text}` could mean bits or bytes; sizes are in bytes, so write {text[:-1]}B")
    scales = _BINARY_PREFIXES if binary_mark else _DECIMAL_PREFIXES
    return _require_whole(text, Fraction(number) * scales[prefix.lower()], "bytes")


def parse_duration(text: str) -> int:
    """Parses a duration like `1h30m` or `2 days` into seconds. A bare number is in seconds."""
    with_units = text + "s" if re.fullmatch(_NUMBER, text) else text.lower()
    parts = _DURATION_PART.findall(with_units) if _DURATION.fullmatch(with_units) else []
    if not parts or any(unit not in _SECONDS_BY_UNIT for _, unit in parts):
        raise ValueError(f"`{printable(text)}` is not a duration; write it like 90s, 15m, 1h30m or 7d")
    seconds = Fraction()
    for number, unit in parts:
        seconds += Fraction(number) * _SECONDS_BY_UNIT[unit]
    return _require_whole(text, seconds, "seconds")


def _require_whole(text: str, amount: Fraction, unit: str) -> int:
    if amount.denominator != 1:
        raise ValueError(f"`{text}` is not a whole number of {unit}")
    return int(amount)


def format_rate(rate: int) -> str:
    """Writes bit/s exactly, with the largest prefix that fits, like `2.5G`."""
    prefix = next((prefix for prefix, scale in _DECIMAL_PREFIXES.items() if rate >= scale), "")
    scale = _DECIMAL_PREFIXES[prefix]
    whole, remainder = divmod(rate, scale)
    decimal_places = len(str(scale)) - 1
    decimals = str(remainder).zfill(decimal_places).rstrip("0")
    number = f"{whole}.{decimals}" if decimals else str(whole)
    return number + prefix.upper()


@functools.lru_cache  # nearly all slices have the same `rekey_bytes`
def format_size(size: int) -> str:
    """Writes bytes in the shortest exact spelling, like `64TB` or `1TiB`."""
    spellings = []
    for scales, unit in [(_DECIMAL_PREFIXES, "B"), (_BINARY_PREFIXES, "iB")]:
        for prefix, scale in scales.items():
            if size % scale == 0:
                spellings.append(f"{size // scale}{prefix.upper()}{unit}")
    return min(spellings, key=len)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Like "1 slice" or "1,200 slices". `plural` is for a noun that does not just take an s."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


@functools.lru_cache
def format_duration(seconds: int) -> str:
    """Writes seconds like `1h30m`. Only a whole number of days above one is written in days."""
    if seconds > _DAY and seconds % _DAY == 0:
        return f"{seconds // _DAY}d"
    counts = {"h": seconds // _HOUR, "m": seconds % _HOUR // _MINUTE, "s": seconds % _MINUTE}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0s"
