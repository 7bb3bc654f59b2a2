"""The ops: their schemas, argument checks and shape functions.

An op's file holds its public function, a `Kernels` protocol that says what its kernels compute, an
`Op` that registers it, and the ATen ops that it replaces. The kernels themselves are in
`qops/triton` and `qops/native`.
"""
