"""Runs a call of a quantized model: as a fused program if a trace fits, else layer by layer."""
