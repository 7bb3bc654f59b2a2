"""Helpers for reading FX graphs of ATen ops, shared by the quantizer and the graph rewrites."""
