"""Mix Flash's residual streams on the portable kernels, and pass them from one stage to the next."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.models.glm5next.common import model as vllm_model
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.models.glm5next.common.model import Glm5NextDecoderLayer, Glm5NextModel
from vllm.models.glm5next.common.mtp import Glm5NextMTP
from vllm.sequence import IntermediateTensors

from rigserve.patches.kernels.device import flash_kernels_for
from rigserve.patches.kernels.formats import Mix, Mixer, Norm
from rigserve.patches.swap import swapped


class LinearAttention(Glm5NextLinearAttention):
    def _forward(self, *, core_attn_out: torch.Tensor, **inputs: torch.Tensor) -> None:
        """vLLM leaves padding rows unwritten, and all rows in a trial step. A NaN there drafts an id out of range."""
        super()._forward(core_attn_out=core_attn_out.zero_(), **inputs)


class MixingLayer(Glm5NextDecoderLayer):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM's layer asks for a warm-up of its TileLang kernels, which need nvcc and which we never launch.
        no_warmup = copy.copy(vllm_config)
        no_warmup.kernel_config = copy.copy(vllm_config.kernel_config)
        no_warmup.kernel_config.enable_jit_warmup = False
        with swapped(vllm_model, Glm5NextLinearAttention=LinearAttention):
            super().__init__(no_warmup, *args, **kwargs)

    def hc_pre(self, x: torch.Tensor, *mixer: torch.Tensor, **norm: Any) -> tuple[torch.Tensor, ...]:
        return self.hc_fused_post_pre(None, x, None, None, *mixer, **norm)[1:]

    def hc_post(self, x: torch.Tensor, residual: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
        return flash_kernels_for(x.device).spread_output(x.contiguous(), residual, Mix(post, comb))

    def hc_fused_post_pre(
        self,
        x: torch.Tensor | None,
        residual: torch.Tensor,
        post: torch.Tensor | None,
        comb: torch.Tensor | None,
        *weights: torch.Tensor,
        norm_weight: torch.Tensor,
        norm_eps: float,
        **unused: Any,
    ) -> tuple[torch.Tensor, ...]:
        weight, scales, bases = weights
        mixer = Mixer(weight, scales, bases, self.hc_eps, self.mhc_sinkhorn_iterations)
        output, mix = (None, None) if x is None else (x.contiguous(), Mix(post, comb))
        streams, mix, normed = flash_kernels_for(residual.device).mix_streams(
            output, residual, mix, mixer, Norm(norm_weight, norm_eps)
        )
        return streams, *mix, normed


class StageModel(Glm5NextModel):
    """A layer leaves its output for the next one to spread over the streams, so a stage's last layer must do that.

    A separate drafter reads the mean of the streams after some layers. vLLM's runner relays those to the last stage.
    """

    supports_aux_hidden_states_over_pp = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        drafting, group = vllm_config.speculative_config, get_pp_group()
        if drafting and drafting.method == "dflash" and group.is_last_rank and not group.is_first_rank:
            sizes = (self.config.vocab_size, self.config.hidden_size)
            self.embed_tokens = VocabParallelEmbedding(*sizes, prefix=f"{prefix}.embed_tokens")  # For the drafter.

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if intermediate_tensors is not None:
            state = (intermediate_tensors["hidden_states"],)
        else:
            state = (self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds,)
        for_drafter = []
        for done, layer in enumerate(self._active_layers, self.start_layer + 1):
            state = layer(positions, *state)
            if done in self.aux_hidden_state_layers:
                # The model's last layer takes the mean itself.
                for_drafter.append(state[0] if done == len(self.layers) else layer.hc_post(*state).mean(1))
        if not get_pp_group().is_last_rank:
            streams = {"hidden_states": layer.hc_post(*state)}
            return IntermediateTensors(streams | self.pack_local_aux_hidden_states(for_drafter))
        return (self.norm(state[0]), for_drafter) if for_drafter else self.norm(state[0])


def empty_streams(model: Any, batch_size: int, dtype: torch.dtype, device: torch.device) -> IntermediateTensors:
    """Replace a model's `make_empty_intermediate_tensors`, and return the buffer that a stage receives into."""
    config = model.model_config.hf_text_config
    streams = torch.zeros(batch_size, config.hc_mult, config.hidden_size, dtype=dtype, device=device)
    return IntermediateTensors({"hidden_states": streams})


_load_drafter = Glm5NextMTP.load_weights


def load_drafter_with_embedding(drafter: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
    """Replace the drafter's `load_weights`, which reads only the MTP layer's own tensors.

    The drafter shares the target model's embedding, which the last stage of a pipeline does not hold.
    """
    own = f"model.layers.{drafter.config.num_hidden_layers}.embed_tokens.weight"
    renamed = ((own if name.endswith("model.embed_tokens.weight") else name, tensor) for name, tensor in weights)
    return set(_load_drafter(drafter, renamed))


def no_flashinfer_top_k() -> None:
    """Replace vLLM's `_flashinfer_topk`. A DFlash2 drafter then uses PyTorch's top-k, which needs no nvcc."""
