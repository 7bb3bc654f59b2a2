"""Stage 2 of `quantize`: decides which values of a graph are quantized."""
