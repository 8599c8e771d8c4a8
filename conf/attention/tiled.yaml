# Online softmax in plain PyTorch, with memory linear in the context.
backend: tiled
block_size: null # the backend's own choice
