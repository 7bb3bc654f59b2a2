"""The ops: schemas, argument checks and shape functions. Kernels live in the providers."""
