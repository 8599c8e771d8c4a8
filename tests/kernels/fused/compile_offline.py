"""Compile the products with epilogues for a Hopper GPU that is not there, and print what each needs, as JSON."""

import json
from unittest import mock

import torch
import triton

from flashgpt.kernels.fused import loss_hopper, mlp_kernel, product
from flashgpt.kernels.fused.loss_chunk import Chunk
from tests.kernels.flash import sass
from tests.kernels.flash.compile_offline import absent_driver
from tests.kernels.flash.platforms import PLATFORMS


def compile_products():
    compiled, platform, run = [], PLATFORMS["sm_90"], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        if kernel is product.product_kernel:
            compiled.append({"shared": binary.metadata.shared, **sass.describe(binary)})

    x, floats = torch.empty(256, 256, dtype=torch.bfloat16), torch.empty(256)
    triton.runtime.driver.set_active(absent_driver(platform))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(product, "platform_of", lambda device: platform),
    ):
        mlp_kernel.gelu_of_product(x, x, floats, "tanh", keep_slope=False)
        mlp_kernel.gelu_of_product(x.half(), x.half(), None, "none", keep_slope=True)
        mlp_kernel.product_times_slope(x, x, x)
        mlp_kernel.product_through_gelu(x, x, x, "tanh")
        mlp_kernel.product_through_gelu(x.half(), x.half(), x.half(), "none")
        loss_hopper.differentiate_logits(Chunk(x, floats.long(), x, floats, floats), x, 250)
    return compiled


if __name__ == "__main__":
    print(json.dumps(compile_products()))
