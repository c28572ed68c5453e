"""Lengths of time as people write them: 90s, 30m, 24h, 7d."""

import re

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def parse_duration(text: str) -> float | None:
    """In seconds. None if the text is not a number with one of the units."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd])", text.strip())
    return float(match[1]) * _SECONDS[match[2]] if match else None


def duration_text(seconds: float) -> str:
    """In the largest unit that gives a whole number."""
    for unit, length in _SECONDS.items():
        if seconds >= length and seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"
