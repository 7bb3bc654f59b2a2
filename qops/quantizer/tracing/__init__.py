"""Stage 1 of `quantize`: exports a module's float code, if a graph can replace that code."""
