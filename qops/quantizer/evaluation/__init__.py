"""Compares a quantized model with the float one, and restores accuracy where too much is lost."""
