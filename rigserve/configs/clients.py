"""Write the settings with which each coding agent or chat program uses a running rig."""

import json
import shlex
from collections.abc import Callable
from typing import Literal, NamedTuple

Client = Literal["claude-code", "codex", "opencode", "aider", "open-webui"]

KEY_VARIABLE = "RIGSERVE_API_KEY"
_SLOWEST_PREFILL_TOK_S = 500
_LEAST_ANSWER_S = 600
_MOST_OUTPUT_TOKENS = 32_000


class Connection(NamedTuple):
    url: str
    """This is the router's address, without `/v1`."""
    model: str
    context: int
    queue_timeout_s: float
    needs_key: bool

    @property
    def timeout_s(self) -> int:
        """A first token may take the longest wait in the queue, and then a slow prefill of the whole context."""
        return round(self.queue_timeout_s + max(self.context / _SLOWEST_PREFILL_TOK_S, _LEAST_ANSWER_S))

    @property
    def output_tokens(self) -> int:
        """Clients keep this much of the context free, so a small context gives up only a quarter."""
        return min(self.context // 4, _MOST_OUTPUT_TOKENS)


class Settings(NamedTuple):
    text: str
    advice: str


def _exports(rig: Connection, key_name: str, **values: object) -> str:
    """Return shell commands. The key is read from the user's variable, so that it is never printed."""
    key = f'"${KEY_VARIABLE}"' if rig.needs_key else "none"
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in values.items()]
    return "\n".join([*lines, f"export {key_name}={key}"])


def _claude_code(rig: Connection) -> Settings:
    roles = ("MODEL", *(f"DEFAULT_{name}_MODEL" for name in ("FABLE", "OPUS", "SONNET", "HAIKU")))
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
    text = _exports(
        rig,
        "ANTHROPIC_AUTH_TOKEN",
        ANTHROPIC_BASE_URL=rig.url,
        **{f"ANTHROPIC_{role}": rig.model for role in roles},
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=rig.context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=rig.output_tokens,
        **dict.fromkeys(timeouts, 1000 * rig.timeout_s),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
    )
    return Settings(text, "Run these in the shell from which you start `claude`.")


def _codex(rig: Connection) -> Settings:
    def table(**values: object) -> list[str]:
        # JSON's strings and numbers are TOML's too.
        return [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]

    lines = [
        *table(model=rig.model, model_provider="rigserve", model_context_window=rig.context),
        *table(model_auto_compact_token_limit=rig.context - rig.output_tokens, web_search="disabled"),
        "\n[model_providers.rigserve]",
        *table(name="rigserve", base_url=f"{rig.url}/v1", wire_api="responses"),
        *table(stream_idle_timeout_ms=1000 * rig.timeout_s),
        *(table(env_key=KEY_VARIABLE) if rig.needs_key else ()),
    ]
    return Settings("\n".join(lines), "Save this as ~/.codex/config.toml, or merge it into that file.")


def _opencode(rig: Connection) -> Settings:
    options = {
        "baseURL": f"{rig.url}/v1",
        "apiKey": f"{{env:{KEY_VARIABLE}}}" if rig.needs_key else "none",
        "timeout": False,  # This one would limit a whole answer.
        **dict.fromkeys(("headerTimeout", "chunkTimeout"), 1000 * rig.timeout_s),
    }
    model = {"tool_call": True, "limit": {"context": rig.context, "output": rig.output_tokens}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "rigserve",
        "options": options,
        "models": {rig.model: model},
    }
    config = {**dict.fromkeys(("model", "small_model"), f"rigserve/{rig.model}"), "provider": {"rigserve": provider}}
    advice = "Save this as ~/.config/opencode/opencode.json, or merge it into that file."
    return Settings(json.dumps(config, indent=2), advice)


def _aider(rig: Connection) -> Settings:
    name, file = f"openai/{rig.model}", '"$HOME/.aider.rigserve.json"'
    limits = {"max_input_tokens": rig.context, "max_output_tokens": rig.output_tokens, "max_tokens": rig.output_tokens}
    free = dict.fromkeys(("input_cost_per_token", "output_cost_per_token"), 0)
    metadata = json.dumps({name: {**limits, **free, "litellm_provider": "openai", "mode": "chat"}})
    exports = _exports(
        rig,
        "AIDER_OPENAI_API_KEY",
        AIDER_OPENAI_API_BASE=f"{rig.url}/v1",
        AIDER_MODEL=name,
        AIDER_EDIT_FORMAT="diff",  # For a model that it does not know, aider has every file written out whole.
        AIDER_TIMEOUT=rig.timeout_s,
    )
    text = f"printf '%s\\n' {shlex.quote(metadata)} >{file}\nexport AIDER_MODEL_METADATA_FILE={file}\n{exports}"
    return Settings(text, "Run these in the shell from which you start `aider`.")


def _open_webui(rig: Connection) -> Settings:
    text = _exports(
        rig, "OPENAI_API_KEY", OPENAI_API_BASE_URL=f"{rig.url}/v1", AIOHTTP_CLIENT_TIMEOUT=2 * rig.timeout_s
    )
    comment = f"# The model's context is {rig.context} tokens. Open WebUI has no setting for that.\n"
    advice = (
        "Give Open WebUI these on its first start, and later change them under Connections. "
        "Give it a key of low priority, since its titles and tags each read the whole chat again."
    )
    return Settings(comment + text, advice)


WRITERS: dict[Client, Callable[[Connection], Settings]] = {
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
    "aider": _aider,
    "open-webui": _open_webui,
}
