# triton on a GPU, tiled elsewhere.
backend: auto
