"""What the ops and their kernels must agree on: values, activations, dtypes and limits.

Throughout qops, "codes" are the integers of a quantized tensor, and a "provider" is one of the two
sets of kernels: Triton for the GPU, or the native C++ library for the CPU.

This package imports nothing else of qops. `python -m tools.generate` writes C++ headers from it.
"""
