"""The one exception that bad input raises."""

from collections.abc import Collection


class ArgandError(ValueError):
    """A setting, file or message is wrong. The text is one line that names the cause."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside [low, high], NaN included."""
    if not low <= value <= high:
        raise ArgandError(f"{name} must be between {low:g} and {high:g}, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ArgandError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
