"""What each input means to the model, read from the nodes that use it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.graph.nodes import bodies, input_names, operand, opset
from shardwright.graph.values import Dims, constant, dims, stored
from shardwright.sharding.sizes import Size

Use = tuple[ir.Node, int]

_COPIES_FIRST = {
    *("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"),
    *("Expand", "Tile", "Slice", "Split", "Gather", "GatherND", "GatherElements", "Pad"),
    "Clip",
}
_COPIES_ANY = {"Concat", "Where", "Min", "Max"}
_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_RANKINGS = _COMPARISONS | {"ArgMax", "ArgMin", "TopK", "Hardmax", "Equal", "Unique", "Sign"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Not", "And", "Or", "Equal", "Min", "Max"}
_POSITIVE = {("Div", 1), ("Mod", 1), ("Log", 0), ("Sqrt", 0), ("Reciprocal", 0), ("Pow", 0)}
_POSITIVE |= {("BatchNormalization", 4), ("QuantizeLinear", 1), ("DequantizeLinear", 1)}
_POSITIVE |= {("BitShift", 1), ("Resize", 2), ("Upsample", 1)}
_COUNTS = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("TopK", 1)}
_COUNTS |= {("Loop", 0), ("Range", 1), ("Range", 2), ("Resize", 3), ("OneHot", 1), ("Pad", 1)}
_COUNTS |= {("Pow", 1), ("Slice", 2), ("Slice", 4)}
_LENGTHS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1), ("Attention", 6)}
_TABLES = {
    # (op, operand that indexes): (operand that is indexed, the attribute that names its axis, axis)
    **{(op, 1): (0, "axis", 0) for op in ("Gather", "GatherElements", "ScatterElements")},
    ("Scatter", 1): (0, "axis", 0),
    ("GatherBlockQuantized", 1): (0, "gather_axis", 0),
    ("EmbedLayerNormalization", 0): (2, "", 0),
    ("EmbedLayerNormalization", 1): (4, "", 0),
    ("EmbedLayerNormalization", 8): (3, "", 0),
    ("SoftmaxCrossEntropyLoss", 1): (0, "", 1),
    ("NegativeLogLikelihoodLoss", 1): (0, "", 1),
    ("RotaryEmbedding", 1): (2, "", 0),
    ("RotaryEmbedding", 3): (1, "", 0),
    ("GroupQueryAttention", 9): (7, "", 0),
}
_SETTINGS = {"axes", "shape", "split", "starts", "ends", "sizes", "scales", "depth"}
_PASTS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4, 5)}
_FARTHEST = 200
"""Values followed from one input, so that the search stays linear in the graph."""


@dataclass
class Role:
    """What the values of an input must be like."""

    tables: list[Size] = field(default_factory=list)
    """The sizes of the dimensions that it indexes."""
    columns: Dims = ()
    """The same, for an input whose rows are coordinates."""
    wraps: bool = True
    """Whether a negative index counts from the end."""
    distinct: bool = False
    """Whether it says where to write, so that a repeat would leave the result undefined."""
    choices: list[int] = field(default_factory=list)
    """The constants that it is tested for."""
    setting: tuple[str, Dims] | None = None
    """For an op's axes, sizes and the like: the standard's name, and the sizes of the op's data."""
    ranked: bool = False
    """Whether its elements are compared with each other, so that ties matter."""
    special: bool = False
    """Whether it is tested for NaN or infinity."""
    mask: bool = False
    lengths: bool = False
    last_position: bool = False
    total_length: bool = False
    positive: bool = False
    count: bool = False
    rate: bool = False
    """Whether it scales a size that the data decides, as a speaking rate does."""
    past_axis: int | None = None
    """For a cache, the axis that each call extends."""


def role_of(value: ir.Value, shape_of: Callable[[ir.Value], Dims | None]) -> Role:
    """The role of an input. `shape_of` may be slow, and is asked only about computed tables."""
    role, rank = Role(), len(dims(value) or ())
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    uses = list(_uses(value, _copies))
    for node, index in uses:
        use = node.op_type, index
        role.positive |= use in _POSITIVE or (node.op_type[:7] == "QLinear" and _is_scalar(value))
        role.ranked |= node.op_type in _RANKINGS
        role.special |= node.op_type in ("IsNaN", "IsInf")
        if index and node.inputs[index] is value:
            role.setting = role.setting or _setting(node, index, shape_of)
        if is_float:
            continue
        _add_tables(role, node, index, shape_of)
        role.count |= use in _COUNTS
        role.lengths |= use in _LENGTHS or (rank == 1 and _bounds_a_range(node, index))
        role.last_position |= use == ("GroupQueryAttention", 5)
        role.total_length |= use == ("GroupQueryAttention", 6)
        if node.op_type == "Equal" and (other := constant(node.inputs[1 - index])) is not None:
            role.choices += [
                int(x) for x in other.flat if other.size == 1 and other.dtype != object
            ]
    if is_float:
        onward = _uses(value, lambda n, i: _copies(n, i) or n.op_type in ("Mul", "Div"))
        rounded = any(n.op_type in ("Ceil", "Round", "Floor") for n, _ in onward)
        role.rate = rank < 2 and rounded and any(n.op_type in ("Mul", "Div") for n, _ in uses)
        role.past_axis = _past_axis(value)
    role.mask = rank >= 2 and not role.tables and not role.columns and _is_mask(value, uses)
    return role


def _setting(
    node: ir.Node, index: int, shape_of: Callable[[ir.Value], Dims | None]
) -> tuple[str, Dims] | None:
    names = input_names(node.op_type, opset(node), node.domain)
    if index >= len(names) or names[index] not in _SETTINGS or node.inputs[0] is None:
        return None
    if (sizes := shape_of(node.inputs[0])) and node.op_type == "Split":
        sizes = (sizes[node.attributes.get_int("axis", 0) % len(sizes)],)
    if node.op_type in ("Expand", "SplitToSequence") or sizes is None:
        return None
    return names[index], sizes


def _is_scalar(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and len(dims(value) or ()) < 2


def _copies(node: ir.Node, index: int) -> bool:
    return node.op_type in _COPIES_ANY or (index == 0 and node.op_type in _COPIES_FIRST)


def _uses(value: ir.Value, passes: Callable[[ir.Node, int], bool]) -> Iterator[Use]:
    """The uses of a value, and of the results of the nodes that pass it on."""
    pending, seen = [value], {value}
    for current in pending:
        for node, index in current.uses():
            yield node, index
            onward = list(node.outputs) if passes(node, index) else []
            if node.op_type in ("Loop", "Scan") and (node.op_type, index) != ("Loop", 0):
                onward = list(bodies(node)[0].inputs)[index : index + 1]
            if len(seen) < _FARTHEST:
                pending += [result for result in onward if result not in seen]
                seen.update(onward)


def _add_tables(
    role: Role, node: ir.Node, index: int, shape_of: Callable[[ir.Value], Dims | None]
) -> None:
    def sizes(position: int) -> Dims:
        table = operand(node, position)
        if (tensor := stored(table)) is not None:
            return tuple(tensor.shape.numpy())
        return (shape_of(table) or ()) if table is not None else ()

    if (node.op_type, index) in _TABLES:
        position, attribute, axis = _TABLES[node.op_type, index]
        shape, axis = sizes(position), node.attributes.get_int(attribute, axis)
        role.tables.append(shape[axis] if -len(shape) <= axis < len(shape) else 2)
        role.wraps &= node.op_type in ("Gather", "GatherElements", "ScatterElements")
    elif index == 1 and node.op_type in ("GatherND", "ScatterND"):
        role.columns = sizes(0)[node.attributes.get_int("batch_dims", 0) :]
    elif (node.op_type, index) == ("OneHot", 0) and (n := constant(node.inputs[1])) is not None:
        role.tables.append(int(n.flat[0]))
        role.wraps = False
    if index == 1 and node.op_type.startswith("Scatter"):
        role.distinct |= node.attributes.get_string("reduction", "none") == "none"


def _bounds_a_range(node: ir.Node, index: int) -> bool:
    if node.op_type not in _COMPARISONS:
        return False
    other = node.inputs[1 - index]
    while other is not None and (maker := other.producer()) and maker.op_type in _COPIES_FIRST:
        other = maker.inputs[0]
    if (known := constant(other, 1 << 16)) is not None:
        return known.size > 1 and known.ravel().tolist() == list(range(known.size))
    maker = other.producer() if other is not None else None
    return maker is not None and maker.op_type == "Range"


def _is_mask(value: ir.Value, uses: list[Use]) -> bool:
    def tests_it(node: ir.Node, index: int) -> bool:
        if node.op_type == "Cast":
            return node.attributes.get_int("to") == ir.DataType.BOOL
        other = constant(node.inputs[1 - index]) if node.op_type in ("Sub", "Equal") else None
        return other is not None and other.size == 1 and other.item() in (0, 1)

    def passes(node: ir.Node, index: int) -> bool:
        kind = node.op_type
        return _copies(node, index) or kind in _ARITHMETIC | _COMPARISONS or kind == "ReduceSum"

    attends = any(
        node.op_type in ("Softmax", "EmbedLayerNormalization") or "Attention" in node.op_type
        for node, _ in _uses(value, passes)
    )
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    if attends and (not is_float or any(tests_it(*use) for use in uses)):
        return True
    # Pooling over a mask looks like any other product, so here the input's name has a say.
    return "mask" in (value.name or "").lower()


def _past_axis(value: ir.Value) -> int | None:
    rank = len(dims(value) or ())
    for node, index in value.uses():
        if rank >= 3 and index in _PASTS.get(node.op_type, ()):
            return rank - 2
        if rank >= 3 and (node.op_type, index) == ("Concat", 0):
            return node.attributes.get_int("axis", 0) % rank or None
    return None
