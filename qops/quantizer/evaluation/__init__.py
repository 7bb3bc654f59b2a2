"""Compares a quantized model with the float one, and repairs it to a budget."""
