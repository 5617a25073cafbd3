"""What vLLM's runner needs of an attention backend. The layers call the kernels themselves."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

from rigserve.patches.attention.context import own_share
from rigserve.patches.attention.spans import cut_spans
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import PAGE, Span, Tokens


def logits_budget_bytes() -> int:
    return int(envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB) << 20


@dataclass
class Batch:
    """One step's metadata. Its tensors are views of lasting buffers, so a CUDA graph sees each new step in them."""

    tokens: Tokens
    spans: list[Span]
    starts: torch.Tensor
    seq_lens: torch.Tensor


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    _last: ClassVar[tuple[CommonAttentionMetadata, Batch] | None] = None

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        capacity = vllm_config.scheduler_config.max_num_batched_tokens
        self.requests = torch.zeros(capacity, dtype=torch.int32, device=device)
        self.lengths = torch.zeros_like(self.requests)
        self.share = own_share(vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        """vLLM asks each kind of cache's builder in turn, always in one order. The first answers for them all."""
        if BatchBuilder._last is None or BatchBuilder._last[0] is not common_attn_metadata:
            BatchBuilder._last = common_attn_metadata, self._build(common_attn_metadata)
        return BatchBuilder._last[1]

    def _build(self, step: CommonAttentionMetadata) -> Batch:
        query_lens = step.query_start_loc_cpu.diff().tolist()
        bounds = step.seq_lens_cpu_upper_bound
        # A decode step may be captured in a graph, which then serves every context length.
        decoding = step.max_query_len <= 1 + self.vllm_config.num_speculative_tokens
        if bounds is None or (decoding and torch.device(self.device).type == "cuda"):
            return self._batch(step, query_lens, [self.vllm_config.model_config.max_model_len] * len(query_lens))
        return self._batch(step, query_lens, bounds.tolist())

    def _batch(self, step: CommonAttentionMetadata, query_lens: list[int], key_bounds: list[int]) -> Batch:
        count = step.num_actual_tokens
        tokens = Tokens(self.requests[:count], self.lengths[:count], step.block_table_tensor)
        spans = cut_spans(query_lens, [-(-bound // self.share.ranks) for bound in key_bounds], logits_budget_bytes())
        batch = Batch(tokens, spans, step.query_start_loc, step.seq_lens)
        self.update_draft_decode_metadata(batch)
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        kernels_for(self.lengths.device).locate_tokens(metadata.starts, metadata.seq_lens, metadata.tokens, self.share)


class PortableImpl(MLAAttentionImpl):
    """Tells vLLM's base layer that attention is sparse, has no dense prefill, and runs on a share of the keys."""

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, num_heads: int, head_size: int, scale: float, **unused: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise AssertionError("PortableAttention.forward calls the kernels itself")


class PortableBackend(AttentionBackend):
    """Serves the latent cache and the index cache alike."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "fp8_ds_mla", "nvfp4_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return "RIGSERVE_PORTABLE"

    @staticmethod
    def get_impl_cls() -> type[PortableImpl]:
        return PortableImpl

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True
