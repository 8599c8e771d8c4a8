# The flash kernels: Gluon on Hopper, portable Triton on other GPUs, Triton's interpreter without one.
backend: triton
