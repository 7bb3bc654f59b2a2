"""The allowed values of string arguments, which the native kernels see as C++ enums."""

from collections.abc import Iterable

# The members of each generated C++ enum, by the enum's name.
ENUMS: dict[str, tuple[str, ...]] = {}


def choices(enum: str, names: Iterable[str]) -> tuple[str, ...]:
    """Declares the C++ `enum qops_<enum>`, and returns its names.

    Add new names at the end, since serialized programs of version 1 store a name's position.
    """
    ENUMS[enum] = tuple(names)
    return ENUMS[enum]


def check_choice(argument: str, given: str, allowed: tuple[str, ...]) -> None:
    if given not in allowed:
        raise ValueError(f"{argument} must be one of {allowed}, got {given!r}")
