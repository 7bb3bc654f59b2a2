"""The sizes beyond which an op refuses its arguments. Each becomes a C++ constant too."""

# The terms of one sum. 32,768 products of 255 × 255 still fit int32.
MAX_REDUCTION = 32_768
# A window's size, stride, padding or dilation, since the kernels combine those in 32 bits.
MAX_WINDOW = 2**20 - 1
# The length of an attention head, since one program on the GPU holds whole heads.
MAX_HEAD = 256
# How many of its last dimensions a tensor can be padded along.
MAX_PADDED = 4
