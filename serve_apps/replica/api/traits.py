"""Finds out what the loaded model and its chat template can take, so that the router can adapt requests to them."""

from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from rigserve.serve_apps.protocol.link import ModelTraits
from rigserve.serve_apps.replica.api.efforts import effort_map


def traits_of(config: Any, state: Any) -> ModelTraits:
    """`config` is the engine's VllmConfig, and `state` is that of vLLM's HTTP app."""
    limits = config.model_config.multimodal_config
    return ModelTraits(
        media=[kind for kind in ("image", "audio", "video") if limits and limits.get_limit_per_prompt(kind)],
        reasons=bool(config.reasoning_config and config.reasoning_config.enabled),
        takes_late_system=not state.anthropic_serving_messages._merge_inline_system,
    )


async def map_efforts(renderer: Any) -> None:
    """Give vLLM's OnlineRenderer a map of efforts, unless the owner has given it one."""
    if not renderer.reasoning_effort_map:
        renderer.reasoning_effort_map = await effort_map(partial(_prompt, renderer))


async def _prompt(renderer: Any, effort: str) -> str | None:
    # The field itself would refuse an effort that is made up.
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}]).model_copy(
        update={"reasoning_effort": effort}
    )
    try:
        _, (prompt,) = await renderer.render_chat(request)
        return str(renderer.renderer.get_tokenizer().decode(prompt["prompt_token_ids"]))
    except Exception:  # A template may raise anything, and a base model has none.
        return None
