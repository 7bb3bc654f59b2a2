"""Turns a float graph and a recipe into a quantize/dequantize (q/dq) graph, and fuses that."""
