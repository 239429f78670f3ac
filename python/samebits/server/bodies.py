"""The bodies of requests. A field that is not listed here is refused, and null means that one is left out."""

import codecs
import json
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from samebits.server.refusal import Refusal

MAX_VALUES = 1_000_000
MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1000
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_SCHEMA_BYTES = 1 << 16

Item = TypeVar("Item")
# Otherwise a million bad items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]


def _small_json(value: dict[str, Any]) -> dict[str, Any]:
    if (size := len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {size} bytes, past the limit of {MAX_SCHEMA_BYTES}")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('only parts of the type "text" are supported')
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: object) -> object:
    """OpenAI gives a call's arguments as text, and chat templates want them as an object."""
    if isinstance(arguments, str):
        arguments = from_json(arguments or "{}", allow_inf_nan=False)
    json.dumps(arguments, allow_nan=False)  # 1e999 is read as infinity.
    return arguments


def _by_token(biases: object) -> object:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > MAX_BIASES:
        raise ValueError(f"it has {len(biases)} entries, past the limit of {MAX_BIASES}")
    if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in biases):
        raise ValueError("its keys must be token ids")
    return {int(key): bias for key, bias in biases.items()}


def _batched(prompt: object) -> object:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    prompts = [prompt] if is_one else prompt
    if not isinstance(prompts, list) or not all(
        isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))
        for each in prompts
    ):
        raise ValueError("it must be text, a list of token ids, or a list of either")
    return prompts


SmallObject = Annotated[dict[str, Any], AfterValidator(_small_json)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("it must be a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given:
            if name not in known:
                raise PydanticCustomError("unsupported", "this parameter is not supported", {"name": name})
        return given

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if sum(map(content.count, b",[{")) > MAX_VALUES:  # Parsing holds up every other thread.
            raise Refusal(f"the body holds more than {MAX_VALUES} commas and brackets")
        try:
            fields = from_json(
                content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys"
            )
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            first = errors.errors(include_input=False, include_url=False)[0]
        path, cause = first["loc"], first["msg"].removeprefix("Value error, ")
        if first["type"] == "unsupported":
            path = (*path, first["ctx"]["name"])
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
        raise Refusal(cause if path else f"the body: {cause}", param=param or None)


class Function(Body):
    name: Name
    description: str | None = None
    parameters: SmallObject | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class ToolChoice(Body):
    """The words "none", "auto" and "required" arrive as types."""

    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError('the type "function", and no other, must name a function')
        return self


class CalledFunction(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed)]
    parsed_arguments: Any = Field(None, exclude=True)


class PastCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)


class Message(Body):
    """The excluded fields, here and above, are those that OpenAI's client adds to an answer."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        return self

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return fields | {"role": "system"} if self.role == "developer" else fields


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: SmallObject = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema", and no other, must have a json_schema')
        return self

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class ModelBody(Body):
    model: str | None = None

    @property
    def choices(self) -> int:
        """Its room in the queue."""
        return 1


class GenerationBody(ModelBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_by_token)
    ] = {}
    stop: Annotated[
        Items[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    receipt: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    user: Any = None

    @property
    def choices(self) -> int:
        return self.n

    @property
    @abstractmethod
    def wants_logprobs(self) -> bool: ...


class Conversation(ModelBody):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: SmallObject = {}


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] | None = None
    # These cannot change an answer, and are not used.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs


class CompletionBody(GenerationBody):
    prompt: Annotated[list[Any], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_batched)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: Literal[""] = ""

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None


class TokenizeBody(Conversation):
    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)] = []
    prompt: str | None = None
    add_special_tokens: Literal[True] = True

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        is_chat = self.messages or self.tools or self.chat_template_kwargs
        if is_chat if self.prompt is not None else not self.messages:
            raise ValueError("it must have either a prompt, or messages with their tools and options")
        return self


class DetokenizeBody(ModelBody):
    tokens: Items[int]
