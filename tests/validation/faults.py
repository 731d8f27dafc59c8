"""Planting faults in models and in partition folders."""

import json
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir

OTHER_OP = {
    **{"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "And": "Or", "Sqrt": "Abs"},
    **{"Relu": "Abs", "Erf": "Tanh", "Tanh": "Sigmoid", "Sigmoid": "Tanh", "Gelu": "Relu"},
    **{"Softmax": "LogSoftmax", "ReduceMean": "ReduceSum", "LessOrEqual": "Less"},
}


def _constant(node, array):
    value = ir.Value(name=f"{node.outputs[0].name}.planted", const_value=ir.tensor(array))
    node.graph.register_initializer(value)
    return value


def _array(value):
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_vector(value):
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor is not None and len(tensor.shape) == 1 and tensor.size > 4


def _keep_only(node, index):
    kept = node.inputs[index]
    node.op_type = "Identity"
    node.resize_inputs(1)
    node.replace_input_with(0, kept)


def swap_operands(node):
    if node.op_type in ("Sub", "Div", "MatMul", "Where", "Concat", "Pow") and node.inputs[1:]:
        *_, first, second = node.inputs
        node.replace_input_with(len(node.inputs) - 2, second)
        node.replace_input_with(len(node.inputs) - 1, first)
        return True
    if node.op_type == "GroupQueryAttention":
        keys, values = node.inputs[3:5]
        node.replace_input_with(3, values)
        node.replace_input_with(4, keys)
        return True


def swap_op(node):
    if node.op_type in OTHER_OP:
        node.attributes.pop("approximate", None)
        node.op_type = OTHER_OP[node.op_type]
        return True


def wrong_axis(node):
    if node.op_type in ("Softmax", "Concat", "Split"):
        node.attributes.add(ir.AttrInt64("axis", node.attributes.get_int("axis", -1) - 1))
        return True
    if node.op_type == "ReduceMean" and "axes" in node.attributes:
        node.attributes.add(ir.AttrInt64s("axes", [1]))
        return True


def wrong_permutation(node):
    if node.op_type == "Transpose" and "perm" in node.attributes:
        *rest, a, b = node.attributes.get_ints("perm")
        node.attributes.add(ir.AttrInt64s("perm", [*rest, b, a]))
        return True
    if node.op_type == "GroupQueryAttention":
        node.attributes.add(ir.AttrInt64("rotary_interleaved", 1))
        return True


def wrong_epsilon(node):
    if "Normalization" in node.op_type:
        node.attributes.add(ir.AttrFloat32("epsilon", 1e-3))
        return True
    small = _array(node.inputs[1]) if node.op_type == "Add" else None
    if small is not None and small.size == 1 and 0 < small.item() < 1e-4:
        node.replace_input_with(1, _constant(node, np.full_like(small, 1e-4)))
        return True


def drop_bias(node):
    if node.op_type == "Add" and any(map(_is_vector, node.inputs)):
        _keep_only(node, int(_is_vector(node.inputs[0])))
        return True
    if node.op_type in ("Gemm", "Conv", "LayerNormalization") and len(node.inputs) == 3:
        node.resize_inputs(2)
        return True


def ignore_mask(node):
    if node.op_type == "Add" and any(n.op_type == "Softmax" for n in node.successors()):
        _keep_only(node, 0)
        return True
    if node.op_type == "And":
        _keep_only(node, 0)
        return True


def freeze_batch(node):
    first = node.inputs[0].producer() if node.op_type == "Concat" else None
    reshapes = any(n.op_type in ("Reshape", "Expand") for n in node.successors())
    if first is not None and first.op_type in ("Shape", "Unsqueeze") and reshapes:
        node.replace_input_with(0, _constant(node, np.array([1], np.int64)))
        return True


def wrong_scales(node):
    if node.op_type == "MatMulNBits":
        scales = _array(node.inputs[2]).copy()
        scales.reshape(-1)[: scales.size // 2] *= 1.02
        node.replace_input_with(2, _constant(node, scales))
        return True


MUTATIONS = [
    *(swap_operands, swap_op, wrong_axis, wrong_permutation, wrong_epsilon, drop_bias),
    *(ignore_mask, freeze_batch, wrong_scales),
]


def mutants(model, each, rng):
    """Up to `each` copies for each kind of fault: (kind, the copy, the planted node's values)."""
    for mutate in MUTATIONS:
        probe = model.clone()
        places = [index for index, node in enumerate(list(probe.graph)) if mutate(node)]
        for index in rng.permutation(places)[:each]:
            copy = model.clone()
            node = copy.graph[int(index)]
            mutate(node)
            for inner in copy.graph:  # An exporter would declare the shapes that it got.
                for value in inner.outputs:
                    value.shape = value.shape if value.is_graph_output() else None
            yield mutate.__name__, copy, {value.name for value in node.outputs}


def stored_weights(folder, device):
    """Where each weight lies in a device's data file."""
    places = {}
    for path in sorted((folder / f"device_{device}").glob("*.onnx")):
        for tensor in onnx.load(path, load_external_data=False).graph.initializer:
            if entries := {entry.key: entry.value for entry in tensor.external_data}:
                place = path.with_name(entries["location"]), int(entries["offset"])
                places[tensor.name] = (*place, int(entries["length"]))
    return places


def read_bytes(place):
    with place[0].open("rb") as file:
        file.seek(place[1])
        return file.read(place[2])


@contextmanager
def overwritten(place, data):
    before = read_bytes(place)
    with place[0].open("r+b", buffering=0) as file:
        file.seek(place[1])
        file.write(data)
        yield
        file.seek(place[1])
        file.write(before)


@contextmanager
def without_collective(folder, index):
    """Each device keeps its own partial sum, and takes it for the total."""
    path = folder / "manifest.json"
    before = {path: path.read_bytes()}
    manifest = json.loads(before[path])
    operand, result = (manifest["collectives"][index][key] for key in ("operand", "result"))
    for number, device in enumerate(manifest["devices"]):
        device["steps"] = [step for step in device["steps"] if step.get("index") != index]
        maker = next(step for step in device["steps"] if operand in step.get("outputs", ()))
        maker["outputs"].append(result)
        file = folder / f"device_{number}" / maker["file"]
        before[file] = file.read_bytes()
        segment = onnx.load(file, load_external_data=False)
        segment.graph.node.append(onnx.helper.make_node("Identity", [operand], [result]))
        segment.graph.output.add(name=result)
        file.write_bytes(segment.SerializeToString())
    path.write_text(json.dumps(manifest))
    yield
    for file, contents in before.items():
        file.write_bytes(contents)


def broken_partitions(model, folder, each, rng):
    """Breaks a two-device folder in one way after another: (kind, the planted node's values)."""
    first, second = stored_weights(folder, 0), stored_weights(folder, 1)
    split = [
        name
        for name in sorted(first.keys() & second.keys() & model.graph.initializers.keys())
        if first[name][2] == second[name][2] and read_bytes(first[name]) != read_bytes(second[name])
    ]
    for name in rng.permutation(split)[:each]:
        a, b = first[name], second[name]
        one, other = read_bytes(a), read_bytes(b)
        readers = model.graph.initializers[name].consumers()
        with overwritten(a, other), overwritten(b, one):
            yield "exchange_shards", {value.name for node in readers for value in node.outputs}
    manifest = json.loads((folder / "manifest.json").read_text())
    sums = [i for i, step in enumerate(manifest["collectives"]) if step["kind"] == "all_reduce"]
    for index in rng.permutation(sums)[:each]:
        with without_collective(folder, index):
            operand = manifest["collectives"][index]["operand"]
            yield "drop_all_reduce", {manifest["values"][operand]["source"]}
