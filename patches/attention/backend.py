"""Give vLLM's model runner what it needs of an attention backend. The layers call the kernels themselves."""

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

from rigserve.patches.attention.dcp import own_dcp_rank
from rigserve.patches.attention.spans import cut_spans
from rigserve.patches.kernels.device import kernels_for
from rigserve.patches.kernels.formats import PAGE, Span, Tokens
from rigserve.placement.launch.settings import DEEP_SCHEDULER_CLASS
from rigserve.placement.plan import WIDE_CHUNKS


def logits_budget_bytes() -> int:
    """Return the most memory that the indexer's logits may take at once."""
    return int(envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB) << 20


@dataclass
class Batch:
    """This is one step's metadata. Its tensors view persistent buffers, so a CUDA graph sees each new step."""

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
        self.dcp = own_dcp_rank(vllm_config)
        self._tokens_per_key = self.dcp.ranks * getattr(vllm_config.model_config.hf_text_config, "index_kpool", 1)
        wide = WIDE_CHUNKS if vllm_config.scheduler_config.scheduler_cls == DEEP_SCHEDULER_CLASS else ()
        self._widest_decode = max((1 + vllm_config.num_speculative_tokens, *wide))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        """Return the step's metadata, which is built once and shared by the latent cache and the index cache.

        vLLM calls each cache's builder in turn, always in the same order, so the first builder's buffers are always
        used.
        """
        if BatchBuilder._last is None or BatchBuilder._last[0] is not common_attn_metadata:
            BatchBuilder._last = common_attn_metadata, self._build(common_attn_metadata)
        return BatchBuilder._last[1]

    def _build(self, step: CommonAttentionMetadata) -> Batch:
        query_lens = step.query_start_loc_cpu.diff().tolist()
        bounds = step.seq_lens_cpu_upper_bound
        # A decode step may be captured in a graph, which then serves every context length.
        decoding = step.max_query_len <= self._widest_decode
        if bounds is None or (decoding and torch.device(self.device).type == "cuda"):
            return self._batch(step, query_lens, [self.vllm_config.model_config.max_model_len] * len(query_lens))
        return self._batch(step, query_lens, bounds.tolist())

    def _batch(self, step: CommonAttentionMetadata, query_lens: list[int], key_bounds: list[int]) -> Batch:
        count = step.num_actual_tokens
        tokens = Tokens(self.requests[:count], self.lengths[:count], step.block_table_tensor)
        spans = cut_spans(
            query_lens, [-(-bound // self._tokens_per_key) for bound in key_bounds], logits_budget_bytes()
        )
        batch = Batch(tokens, spans, step.query_start_loc, step.seq_lens)
        self.update_draft_decode_metadata(batch)
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """Recompute each token's request and length in place, from the lengths now on the device."""
        kernels_for(self.lengths.device).locate_tokens(metadata.starts, metadata.seq_lens, metadata.tokens, self.dcp)


class PortableImpl(MLAAttentionImpl):
    """This tells vLLM's base layer that attention is sparse, has no dense prefill, and supports DCP."""

    is_sparse = True
    supports_dense_mha_prefill = False
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, num_heads: int, head_size: int, scale: float, **unused: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise AssertionError("PortableAttention.forward calls the kernels itself")


class PortableBackend(AttentionBackend):
    """This backend serves both the latent cache and the index cache."""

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
