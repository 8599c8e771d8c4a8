"""The steps of attention as Triton kernels of their own, for when the matrix of scores is wanted."""
