"""Inferring a model's shapes from its inputs and weights alone: declared ones may be stale."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.graph.internals import forget, listed
from shardwright.graph.names import Names
from shardwright.graph.nodes import NotConstant, bodies, setting, stamp_versions
from shardwright.graph.shapes import contrib, library, windows  # noqa: F401 (registers sizes)
from shardwright.graph.shapes.arithmetic import infer_contents
from shardwright.graph.shapes.library import Inferred
from shardwright.graph.shapes.remembering import call_key, node_key, recall, remember
from shardwright.graph.shapes.sizes import SIZE_RULES
from shardwright.graph.values import CONTENTS, DECLARED, Dim, Dims, contents, dims, shape_of, stored
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


@dataclass
class _Functions:
    """A model's functions, and the results of the calls so far."""

    bodies: Mapping[ir.OperatorIdentifier, ir.Function]
    calls: dict[Hashable, list[Inferred]] = field(default_factory=dict)
    entered: set[ir.OperatorIdentifier] = field(default_factory=set)


_NO_FUNCTIONS = _Functions({})

DECLARED_DOMAINS: set[str] = set()
"""Domains whose nodes come with exact types and shapes, which inference leaves as they are."""

_NO_NAMES = (None, "", "?", "None", "-1")
_LONGEST_SIZE = 200
"""Characters. Sizes that feed on each other can grow without bound; longer ones become unknown."""


def infer_shapes(model: ir.Model) -> None:
    """Give every value the type and sizes that follow from the model's inputs, in place.

    Inputs that use one name for a dimension are taken to agree on it; a partition checks that on
    each call. Inputs and outputs keep the names that they declare for their symbolic dimensions.
    """
    stamp_versions(model)
    graph = model.graph
    names = Names(str(dim) for value in graph.inputs for dim in value.shape or ())
    for value in graph.inputs:
        if value.shape is not None:
            sizes = enumerate(value.shape)
            value.shape = ir.Shape([_input_dim(d, f"{value.name}_{i}", names) for i, d in sizes])
    declared = [value.shape for value in graph.outputs]
    _infer_graph(graph, _Functions(model.functions))
    for value, shape in zip(graph.outputs, declared, strict=True):
        if shape is None or value.producer() is None:
            continue
        if value.shape is None:
            value.meta[DECLARED] = shape
        elif len(shape) == len(value.shape):
            value.shape = ir.Shape(list(map(_labelled, value.shape, shape)))


def _input_dim(dim: int | ir.SymbolicDim, if_nameless: str, names: Names) -> int | Dim:
    if isinstance(dim, Dim) or (isinstance(dim, int) and dim >= 0):
        return dim
    label = None if isinstance(dim, int) else dim.value
    return Dim(sz.symbol(names.fresh(if_nameless) if label in _NO_NAMES else str(label)), label)


def _labelled(
    inferred: int | ir.SymbolicDim, declared: int | ir.SymbolicDim
) -> int | ir.SymbolicDim:
    if isinstance(inferred, Dim) and isinstance(declared, ir.SymbolicDim):
        return Dim(inferred.size, declared.value)
    return inferred


def _infer_graph(graph: ir.Graph, functions: _Functions) -> None:
    for value in graph.initializers.values():
        if (tensor := stored(value)) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in listed(graph):
        _infer_node(node, functions)


def infer_node(
    node: ir.Node, functions: Mapping[ir.OperatorIdentifier, ir.Function] | None = None
) -> None:
    """Infer one node's results from its operands. What cannot be inferred becomes unknown."""
    _infer_node(node, _Functions(functions) if functions else _NO_FUNCTIONS)


def _infer_node(node: ir.Node, functions: _Functions) -> None:
    if node._domain in DECLARED_DOMAINS:
        return
    if node._op_type == "Constant" and (tensor := stored(node.outputs[0])) is not None:
        _assign(node.outputs[0], ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))
        return
    is_call = bool(functions.bodies) and node.op_identifier() in functions.bodies
    key = None if is_call else node_key(node)
    if recall(key, node):
        return
    try:
        results = _call(node, functions) if is_call else _results(node, functions)
    except (NotConstant, IndexError, ValueError, TypeError):
        results = []  # an invalid node among them: onnxruntime will say what is wrong with it
    for index, value in enumerate(node.outputs):
        kind, sizes = results[index] if index < len(results) else (None, None)
        _assign(value, kind, sizes)
    if node.inputs and node.outputs and (elements := infer_contents(node)) is not None:
        node.outputs[0].meta[CONTENTS] = elements
    if key is not None:
        remember(key, node, results)


def _assign(value: ir.Value, kind: ir.TypeProtocol | None, sizes: Dims | None) -> None:
    if type(kind) is ir.TensorType and type(value.type) in (ir.TensorType, type(None)):
        value.type = ir.TensorType(kind.dtype)
    else:
        value.type = value.type or kind
    value.shape = None if sizes is None else shape_of(map(_bounded, sizes))
    forget(value, CONTENTS)


def _bounded(size: Size) -> Size:
    if isinstance(size, int):
        return size if size >= 0 else sz.unknown()
    return size if len(str(size)) <= _LONGEST_SIZE else sz.unknown()


def _results(node: ir.Node, functions: _Functions) -> Sequence[Inferred]:
    if not node.domain and node.op_type in _CONTROL_FLOW:
        return _CONTROL_FLOW[node.op_type](node, functions)
    if inner := bodies(node):
        for body in inner:
            for value in body.inputs:
                value.shape = None
            _infer_graph(body, functions)
        return []
    if (rule := SIZE_RULES.get((node.domain, node.op_type))) is None:
        return library.infer(node)
    kinds = contrib.result_types(node) or [k for k, _ in library.infer(node, types_only=True)]
    try:
        shapes = [*rule(node), *[None] * len(kinds)]
    except NotConstant:
        shapes = [None] * len(kinds)
    return list(zip(kinds, shapes, strict=False))


def _of(value: ir.Value | None) -> Inferred:
    return None if value is None else value.type, dims(value)


def _common(a: Dims | None, b: Dims | None) -> Dims | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else sz.unknown() for x, y in zip(a, b, strict=True))


def _call(node: ir.Node, functions: _Functions) -> list[Inferred]:
    name, key = node.op_identifier(), call_key(node)
    if name in functions.entered:
        return []
    if key in functions.calls:  # Sizes that the data decides are this call's own.
        given = {size for value in node.inputs for size in dims(value) or ()}
        return [
            (
                kind,
                sizes and tuple(s if s in given or sz.is_known(s) else sz.unknown() for s in sizes),
            )
            for kind, sizes in functions.calls[key]
        ]
    functions.entered.add(name)
    try:
        functions.calls[key] = _enter(node, functions.bodies[name], functions)
    finally:
        functions.entered.remove(name)
    return functions.calls[key]


def _enter(node: ir.Node, function: ir.Function, functions: _Functions) -> list[Inferred]:
    body = function.graph.clone()
    given = {**function.attributes, **node.attributes}
    for inner in body.all_nodes():
        for name, attribute in list(inner.attributes.items()):
            if attribute.ref_attr_name is not None:
                actual = given.get(attribute.ref_attr_name)
                del inner.attributes[name]
                if actual is not None and actual.value is not None:
                    inner.attributes[name] = ir.Attr(name, actual.type, actual.value)
    for index, formal in enumerate(body.inputs):
        if index >= len(node.inputs) or (operand := node.inputs[index]) is None:
            for user, position in formal.uses():
                user.replace_input_with(position, None)
            continue
        _assign(formal, *_of(operand))
        if (known := contents(operand)) is not None:
            formal.meta[CONTENTS] = known
    _infer_graph(body, functions)
    return [_of(value) for value in body.outputs]


def _if(node: ir.Node, functions: _Functions) -> list[Inferred]:
    first, second = bodies(node)
    _infer_graph(first, functions)
    _infer_graph(second, functions)
    pairs = zip(first.outputs, second.outputs, strict=True)
    return [(a.type or b.type, _common(dims(a), dims(b))) for a, b in pairs]


def _carry(
    body: ir.Graph, initial: Sequence[ir.Value | None], skip: tuple[int, int], functions: _Functions
) -> list[Inferred]:
    """Infer a body, forgetting each size of a carried value that an iteration changes."""
    formals, carried = body.inputs[skip[0] :], [_of(value) for value in initial]
    varying: set[Size] = set()
    while True:
        for formal, state in zip(formals, carried, strict=False):
            _assign(formal, *state)
        _infer_graph(body, functions)
        settled = True
        for index, (kind, before) in enumerate(carried):
            after = dims(body.outputs[skip[1] + index])
            if before is None:
                continue
            if after is None or len(after) != len(before):
                carried[index], settled = (kind, None), False
                continue
            sizes = list(before)
            for i, size in enumerate(before):
                if size != after[i] and size not in varying:
                    sizes[i], settled = sz.unknown(), False
                    varying.add(sizes[i])
            carried[index] = kind, tuple(sizes)
        if settled:
            return [
                (k, s and tuple(sz.unknown() if d in varying else d for d in s)) for k, s in carried
            ]


def _stacked(value: ir.Value, count: Size, along: int) -> Inferred:
    if (sizes := dims(value)) is None:
        return value.type, None
    outer = [size if sz.is_known(size) else sz.unknown() for size in sizes]
    outer.insert(along % (len(outer) + 1), count)
    return value.type, tuple(outer)


def _loop(node: ir.Node, functions: _Functions) -> list[Inferred]:
    (body,) = bodies(node)
    for formal, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        # onnxruntime passes these two as scalars unless the body declares a vector.
        _assign(formal, ir.TensorType(dtype), (1,) if dims(formal) else ())
    carried = _carry(body, node.inputs[2:], (2, 1), functions)
    trips = sz.unknown()
    return carried + [_stacked(value, trips, 0) for value in body.outputs[1 + len(carried) :]]


def _scan(node: ir.Node, functions: _Functions) -> list[Inferred]:
    (body,) = bodies(node)
    scanned = setting(node, "num_scan_inputs")
    states = len(node.inputs) - scanned
    trips: Size = sz.unknown()
    axes = setting(node, "scan_input_axes", [0] * scanned)
    for formal, value, along in zip(body.inputs[states:], node.inputs[states:], axes, strict=True):
        kind, sizes = _of(value)
        if sizes is not None:
            trips, along = sizes[along], along % len(sizes)
        _assign(formal, kind, sizes and sizes[:along] + sizes[along + 1 :])
    carried = _carry(body, node.inputs[:states], (0, 0), functions)
    stacked = body.outputs[states:]
    axes = setting(node, "scan_output_axes", [0] * len(stacked))
    return carried + [_stacked(v, trips, along) for v, along in zip(stacked, axes, strict=True)]


_CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}
