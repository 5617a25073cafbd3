"""These models describe the parts of OpenAI's replies that validation reads."""

from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rigserve.common.invalid import InvalidValue
from rigserve.validate.client.endpoint import RequestError


class PromptTokensDetails(BaseModel):
    cached_tokens: int | None = None


class CompletionUsage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: PromptTokensDetails | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class ToolCall(BaseModel):
    function: Function | None = None


class Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Logprobs(BaseModel):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Choice(BaseModel):
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None

    @property
    def text_length(self) -> int:
        """Count the characters of content, reasoning and tool arguments that this chunk adds."""
        delta = self.delta or Message()
        calls = (call.function.arguments for call in delta.tool_calls or () if call.function)
        texts = (self.text, delta.content, delta.reasoning or delta.reasoning_content, *calls)
        return sum(len(text) for text in texts if text)


class Completion(BaseModel):
    """A completion is either a whole reply or one chunk of a stream."""

    choices: list[Choice] | None = None
    usage: CompletionUsage | None = None

    @classmethod
    def of(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as invalid:
            raise RequestError(f"the reply does not have OpenAI's shape at {InvalidValue(invalid).key}") from None

    @property
    def choice(self) -> Choice:
        return self.choices[0] if self.choices else Choice()
