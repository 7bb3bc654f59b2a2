"""What `quantize` returns: a module that stands in for the float one, and its stored forms."""
