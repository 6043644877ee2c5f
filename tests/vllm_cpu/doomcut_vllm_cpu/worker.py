"""Importing this, as vLLM's worker process does, puts the stand-ins in place."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import logprob, sampler

from . import wire


class Worker(CPUWorker):
    pass


class Attention(cpu_attn.CPUAttentionBackendImpl):
    """The cache is `[blocks, kv_heads, block_size, 2 * head_size]`."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        real = (slot_mapping >= 0).nonzero()[:, 0]
        slots, size = slot_mapping[real], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key[real], value[real]], -1)

    def forward(self, layer, query, key, value, kv_cache, metadata, output, **_):
        if metadata is None:
            return output
        assert self.sliding_window == -1 and not self.logits_soft_cap
        starts = metadata.query_start_loc.tolist()
        for index, length in enumerate(metadata.seq_lens.tolist()):
            rows, count = slice(starts[index], starts[index + 1]), starts[index + 1] - starts[index]
            if count:
                blocks = metadata.block_table[index, : -(-length // kv_cache.shape[2])]
                keys, values = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].chunk(2, -1)
                causal = torch.ones(count, length, dtype=torch.bool).tril(length - count)
                attended = scaled_dot_product_attention(
                    query[rows].transpose(0, 1)[None], keys, values, causal, scale=self.scale, enable_gqa=True
                )
                output[rows] = attended[0].transpose(0, 1)
        return output


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]


def sample(logits, requests, temperature, seeds, positions, **_):
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature[request]:
            seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
            generator = torch.Generator().manual_seed(seed)
            tokens[row] = torch.multinomial(logits[row].float().softmax(-1), 1, generator=generator)
    return tokens


wire.install()
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
FixFunctionalizationPass.__call__ = lambda self, graph: None  # it spares copies around the CUDA kernels

# Kernels that span the vocabulary are too slow in Triton's interpreter.
sampler.gumbel_sample = sample
logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())
topk_topp_sampler.apply_top_k_top_p_triton = lambda logits, k, p, **_: (
    topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)
)
