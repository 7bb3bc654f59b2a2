"""The one kind of warning that the quantizer gives."""


class QuantizationWarning(UserWarning):
    """A quantized model is far from the float one, or less of it is int8 than one would expect."""


def listed(names: list[str], most: int = 5) -> str:
    shown = ", ".join(repr(name or "(model)") for name in names[:most])
    return shown + f" and {len(names) - most} more" * (len(names) > most)
