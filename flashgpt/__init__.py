"""Fast attention that you can read and trust, and a small GPT trainer around it."""

import os
import sys
from pathlib import Path

import torch

# In a checkout, kernels/, model/ and conf/ stand beside this folder; installed, they are inside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# With no GPU, Triton's kernels run in its interpreter. Triton reads the switch as it is imported, and flipping it
# later would leave half of it compiled. Counting devices, unlike `is_available`, keeps the process safe to fork.
if "triton" not in sys.modules and torch.cuda.device_count() == 0:
    os.environ.setdefault("TRITON_INTERPRET", "1")

from flashgpt.huggingface.registration import register_transformers
from flashgpt.kernels.adapters.arrays import online_softmax_step, tiled_attention
from flashgpt.kernels.adapters.flash_attn import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from flashgpt.kernels.adapters.functions import FlashAttentionTiled, FlashAttentionTriton
from flashgpt.kernels.adapters.fused_qkv import self_attention
from flashgpt.kernels.adapters.kv_cache import flash_attn_with_kvcache
from flashgpt.kernels.adapters.prefill import context_attention_fwd
from flashgpt.kernels.adapters.pytorch import scaled_dot_product_attention
from flashgpt.kernels.alibi import alibi_slopes
from flashgpt.kernels.attention import attention, attention_kernel
from flashgpt.kernels.problem import UnsupportedError
from flashgpt.kernels.unfused.scores import qk_scores
from flashgpt.kernels.unfused.softmax import scaled_softmax, scaled_softmax_backward, scaled_softmax_forward

__all__ = [
    "FlashAttentionTiled",
    "FlashAttentionTriton",
    "UnsupportedError",
    "alibi_slopes",
    "attention",
    "attention_kernel",
    "context_attention_fwd",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "online_softmax_step",
    "qk_scores",
    "register_transformers",
    "scaled_dot_product_attention",
    "scaled_softmax",
    "scaled_softmax_backward",
    "scaled_softmax_forward",
    "self_attention",
    "tiled_attention",
]
