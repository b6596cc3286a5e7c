"""The one exception that bad input raises."""


class ArgandError(ValueError):
    """A setting, file or message is wrong. The text is one line that names the cause."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Refuse a value outside [low, high], NaN included."""
    if not low <= value <= high:
        raise ArgandError(f"{name} must be between {low:g} and {high:g}, got {value}")
