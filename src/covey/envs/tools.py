"""Tool calling: describe Python functions to the model as JSON schemas, and run its calls."""

import inspect
import json
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache, partial
from reprlib import repr as brief
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from covey.envs.calls import then
from covey.envs.content import content_of
from covey.errors import InputError
from covey.replies import call_arguments

CALL_FORM = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


class ToolCall(NamedTuple):
    """One tool call from a reply."""

    name: str
    arguments: Any
    error: str | None = None
    """The message that the policy gets in place of a result, if the call is malformed."""


class Tool:
    """A function that the policy may call, with a schema from its type hints and docstring."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # Each episode may bring the same methods, bound to another instance.
        plain = getattr(function, "__func__", function)
        describe = _describe if inspect.isfunction(plain) else _describe.__wrapped__
        self._arguments, self.schema = describe(plain, plain is not function)
        self.name: str = self.schema["function"]["name"]

    def run(self, arguments: Any) -> Any:
        """Validate the arguments and call the function. Return its result or error as content.

        That is text, unless the result holds an image. An async function gives an awaitable of it.
        """
        try:
            valid = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: bad arguments for {self.name}. {'; '.join(problems)}."
        fields = type(valid).model_fields
        keywords = {str(fields[key].alias): getattr(valid, key) for key in valid.model_fields_set}
        as_content = partial(content_of, write=_as_text, method=f"the tool {self.name}")
        return then(self.function(**keywords), as_content)


class DescribedTool(NamedTuple):
    """A tool that brings its own schema and checks its own arguments, as a server's tool does."""

    schema: dict[str, Any]
    function: Callable[[Any], Any]
    """Takes the arguments as a dict. It gives a message's content, or a `Step` with it."""

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    def run(self, arguments: Any) -> Any:
        return self.function(arguments)


Toolbox = dict[str, Tool | DescribedTool]


def toolbox(functions: Iterable[Callable[..., Any] | DescribedTool]) -> Toolbox:
    """Make a `Tool` of each function, by name. Refuses two different functions with one name."""
    tools: Toolbox = {}
    for function in functions:
        tool = function if isinstance(function, DescribedTool) else Tool(function)
        if tools.setdefault(tool.name, tool).function != tool.function:
            raise InputError(f"tools: two are named {tool.name!r}. Rename one.")
    return tools


def checked_call(value: Any, names: Collection[str]) -> ToolCall:
    """Validate one of a reply's parsed tool calls against the tools' names."""
    if isinstance(value, str):
        error = "Error: the call is malformed. Write it in the format that came with the tools."
        return ToolCall("unknown", None, error)
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
        return ToolCall("unknown", None, f"Error: write a call as {CALL_FORM}, in valid JSON.")
    if name not in names:
        error = f"Error: there is no tool {brief(name)}. The tools are: {', '.join(names)}."
        return ToolCall("unknown", None, error)
    if (arguments := call_arguments(value)) is None:
        return ToolCall(name, None, 'Error: "arguments" must be a JSON object.')
    return ToolCall(name, arguments)


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        return json.dumps(result, ensure_ascii=False, skipkeys=True, default=str)
    return str(result)


class _Untitled(GenerateJsonSchema):
    """Leaves pydantic's field titles out of a schema."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=256)
def _describe(function: Callable[..., Any], bound: bool) -> tuple[type[BaseModel], dict[str, Any]]:
    """A pydantic model of a function's arguments, and its schema as chat templates take it."""
    # Imported late, so that the commands can check their settings before transformers loads.
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    inner = getattr(function, "func", function)
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    description, notes, _ = parse_google_format_docstring(inspect.getdoc(inner) or "")
    try:
        parameters = _parameters(partial(function, None) if bound else function)
        # Under aliases, since a parameter may share its name with a method of the model.
        fields: dict[str, Any] = {
            f"p{index}": _field(parameter, (notes or {}).get(parameter.name))
            for index, parameter in enumerate(parameters)
        }
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
        model = create_model(name, __config__=config, **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except Exception as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"tools: {name} cannot be described to the model: {cause}. Give each parameter a "
            "name and a type hint that JSON can hold."
        ) from None
    shown = {
        key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema
    }
    described = {"name": name, "description": description or "", "parameters": shown}
    return model, {"type": "function", "function": described}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that the model may set. Those that `partial` fixes, like a key, are hidden."""
    fixed = function.keywords if isinstance(function, partial) else {}
    return [
        parameter
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in fixed
    ]


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    """One parameter as a pydantic field: its type, and its default and description."""
    if parameter.annotation is parameter.empty:
        raise TypeError(f"{parameter.name!r} has no type hint")
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise TypeError(f"{parameter.name!r} is positional only")
    default: Any = ... if parameter.default is parameter.empty else parameter.default
    described: dict[str, Any] = {"description": description} if description else {}
    return parameter.annotation, Field(default, alias=parameter.name, **described)
