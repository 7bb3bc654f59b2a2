"""Runs a call as a fused program, or layer by layer."""
