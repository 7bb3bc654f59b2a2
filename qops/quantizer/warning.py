"""The one kind of warning that the quantizer gives."""


class QuantizationWarning(UserWarning):
    """Warns that a quantized model may be less accurate, or less quantized, than you expect.

    `quantize` gives this warning when:

    - an output, or one of its channels, is far from the float model's;
    - calibration saw only zeros at some value, or too few samples to settle a range;
    - a module cannot be traced whole, or little of the model runs in int8;
    - the target of `min_sqnr` or `max_drop` is not met.

    A quantized model also gives it when a call reaches a layer that calibration never ran, has an
    input far outside the calibrated range, or has sizes for which it must run unfused.

    `warnings.simplefilter("error", qops.QuantizationWarning)` turns these warnings into errors.
    """


def listed(names: list[str], most: int = 5) -> str:
    """Formats module names for a message, and shows at most `most` of them."""
    shown = ", ".join(repr(name or "(model)") for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
