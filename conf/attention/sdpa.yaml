# PyTorch's scaled_dot_product_attention, as a yardstick.
backend: sdpa
