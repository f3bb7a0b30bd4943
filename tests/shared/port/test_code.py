"""A model's own text reaches a port only as a name, a literal or plain words."""

import ast
import keyword
from dataclasses import replace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from twinrun.shared.port import library
from twinrun.shared.port.code import class_identifier, identifier, literal
from twinrun.shared.port.graph import Function, Graph, Layer, Node, Ref, Spec, Value, Variable
from twinrun.shared.port.model_file import write_port

HOSTILE = "\"\"\"'''\nimport os; os.system('x')\n{0}{} # \\"


def one_dense_layer(name, **settings):
    vector = Value((None, 2), "float")
    config = {"units": 2, "activation": "linear", "use_bias": False} | settings
    call = Node(operation="Dense", inputs=[Ref(0)], outputs=[1], layer=1, source=name)
    trace = Function(
        values=[vector] * 2, inputs={"inputs": {name: 0}}, nodes=[call], outputs={name: 1}
    )
    given = {"output": {name: 0}, "target": {name: 1}}
    kernel = Variable(name=name, layer=1, value=Value((2, 2), "float"), trainable=True)
    graph = Graph(
        layers=[
            Layer(name=name, class_name=name, functional=True),
            Layer(name=name, class_name="Dense", settings=config, variables={"kernel": "k"}),
        ],
        variables={"k": kernel},
        training=trace,
        evaluation=trace,
        loss=replace(trace, inputs=given, nodes=[], outputs=0),
        optimizer=Spec("SGD", {"learning_rate": 0.1}),
        schedule=None,
        squares_each_row=False,
        input_names=[name],
        channels_first=False,
        one_hot_classes=None,
    )
    return write_port(graph, {"k": np.eye(2)})


def calls_and_imports(source):
    found = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Call | ast.Import)]
    return len(found)


@given(st.text(min_size=1))
@example(HOSTILE)
@example("keras_compat")
@example("Path")
def test_no_name_changes_what_a_port_does(name):
    for settings in ({}, {name + "?": name}):
        plain = one_dense_layer("plain", **({"unknown": 1} if settings else {}))
        port = one_dense_layer(name, **settings)
        assert calls_and_imports(port.model) == calls_and_imports(plain.model)
        assert len(port.holes) == bool(settings)


def test_a_setting_that_no_emitter_takes_is_not_dropped():
    (hole,) = one_dense_layer("layer", new_in_keras=False).holes
    assert hole.startswith("the setting new_in_keras=False in layer")


@given(st.text(), st.sets(st.sampled_from(["layer", "layer_2", "a", "Model", "Model2"])))
def test_a_name_is_a_fresh_identifier(text, taken):
    for name in (identifier(text, taken), class_identifier(text, taken)):
        assert name.isascii() and name.isidentifier()
        assert not keyword.iskeyword(name) and name not in taken


@given(st.recursive(st.text() | st.integers() | st.floats(allow_nan=False) | st.none(), st.lists))
def test_a_literal_reads_back(value):
    assert eval(literal(value)) == value


def test_the_library_defines_each_name_once():
    files = (library.FOLDER / f"{name}.py" for name in library.FILES)
    statements = (node for file in files for node in ast.parse(file.read_text()).body)
    names = list(filter(None, map(library.name_of, statements)))
    assert len(names) == len(set(names)) > 100
