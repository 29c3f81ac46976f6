"""A parameter's type is found wherever its schema keeps it."""

import pytest

from tests.rollout.test_real_templates import model_of

YEAR = {"$ref": "#/$defs/Year"}
DEFINITIONS = {
    "Year": {"enum": ["2023", "2024"], "type": "string"},
    "a/b": {"anyOf": [YEAR]},
    "Count": {"type": "integer"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, YEAR]},
    "Query": {"properties": {"x": YEAR}},
}


def of(schema):
    return {"type": "object", "properties": {"x": schema}}


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        (of(YEAR), "2024"),
        (of({"anyOf": [YEAR, {"type": "null"}]}), "2024"),
        (of({"allOf": [YEAR]}), "2024"),
        (of({"$ref": "#/$defs/a~1b/anyOf/0"}), "2024"),
        (of({"$ref": "#/$defs/Loop"}), "2024"),
        ({"$ref": "#/$defs/Query"}, "2024"),
        (of({"$ref": "#/$defs/Count"}), 2024),
        (of({"$ref": "#/$defs/Missing/type"}), 2024),
        (of({"$ref": 7, "anyOf": True}), 2024),
    ],
)
def test_a_reference_gives_the_type_of_a_value_without_quotes(parameters, value):
    chat = model_of("qwen3_coder").chat
    function = {"name": "f", "parameters": parameters | {"$defs": DEFINITIONS}}
    text = "<tool_call>\n<function=f>\n<parameter=x>\n2024\n</parameter>\n</function>\n</tool_call>"
    tools = [{"type": "function", "function": function}]
    parts = chat.parser.parse((), chat.encode([text])[0], text, "", tools)
    assert parts.tool_calls == [{"name": "f", "arguments": {"x": value}}]
