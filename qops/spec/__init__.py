"""What the ops and both providers must agree on: values, activations, dtypes and limits.

This package imports nothing else of qops. `python -m tools.generate` writes its C++ twin.
"""
