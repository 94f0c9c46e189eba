"""Holds the converters of com.microsoft to the schemas of the installed ONNX Runtime."""

import ast
import inspect
import textwrap
from typing import Literal, get_args, get_origin

import pytest
from onnx import AttributeProto, helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

from tensorkiln.frontend.onnx.operators import all_converters

SCHEMAS = {
    name: schema
    for schema in get_all_operator_schema()
    if (name := f"{schema.domain}.{schema.name}") in all_converters()
    and schema.domain == "com.microsoft"
}

# What a converter takes and doesn't read, because it changes no result of the CPU provider.
WITHOUT_EFFECT = {
    "Attention": {"rotary_embedding_dim"},  # only with do_rotary, which is refused
    "EmbedLayerNormalization": {"mask_index_type"},  # whether the second output is wanted
    "LinearAttention": {"chunk_size"},  # a hint for speed
    "MatMulBnb4": {"training_mode"},  # what to keep for a backward pass
    "QMoE": {"accuracy_level"},  # a minimum, and float32 is the highest
    "RotaryEmbedding": {"is_packed_batching", "scale"},
}


def function_of(name):
    return all_converters()[name][-1].function


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_attribute_and_input_has_a_parameter(name):
    parameters = inspect.signature(function_of(name)).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert set(SCHEMAS[name].attributes) <= keywords
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        assert len(parameters) - len(keywords) == len(SCHEMAS[name].inputs)


def names_read_by(function):
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    read = {x.id for line in definition.body for x in ast.walk(line) if isinstance(x, ast.Name)}
    if hasattr(function, "forwards_to") and "attributes" in read:
        own = {x.arg for x in ast.walk(definition.args) if isinstance(x, ast.arg)}
        read |= names_read_by(function.forwards_to) - own
    return read


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_parameter_is_read_or_has_only_one_meaning(name):
    function = function_of(name)
    read = names_read_by(function)
    unread = {
        each.name
        for each in inspect.signature(function).parameters.values()
        if each.name not in read
        and not (
            get_origin(each.annotation) is Literal
            and {*get_args(each.annotation)} <= {0, each.default}
        )
    }
    assert unread == WITHOUT_EFFECT.get(SCHEMAS[name].name, set())


@pytest.mark.parametrize("name", [name for name in SCHEMAS if SCHEMAS[name].attributes])
def test_defaults_are_the_schemas(name):
    parameters = inspect.signature(function_of(name)).parameters
    for key, attribute in SCHEMAS[name].attributes.items():
        if (default := AttributeProto.FromString(attribute._default_value)).type:
            ours = helper.make_attribute(key, parameters[key].default, attr_type=default.type)
            assert helper.get_attribute_value(ours) == helper.get_attribute_value(default), key
