"""The sizes beyond which an op refuses its arguments. Each becomes a C++ constant too."""

# The number of products in one dot product. 32,768 products of 255 × 255 still fit int32.
MAX_REDUCTION = 32_768
# A window's size, stride, padding or dilation, since the kernels combine those in 32 bits.
MAX_WINDOW = 2**20 - 1
# The head dimension of attention, since one Triton program holds whole heads.
MAX_HEAD = 256
# The number of trailing dimensions that `pad` can pad.
MAX_PADDED = 4
