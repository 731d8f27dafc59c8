"""How the ops that shape, index and resample tensors changed between opsets."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder, copy_attribute
from shardwright.graph.values import constant, contents, dims, stored
from shardwright.rules.opsets.form import Blocked, Form, Results, down_from, up_to
from shardwright.sharding import sizes as sz

_INT64 = ir.DataType.INT64
_END = 2**63 - 1


@down_from(12, "Constant")
def _constant_as_tensor(form: Form) -> None:
    if (tensor := stored(form.node.outputs[0])) is not None:
        form.given = {"value": tensor}


@down_from(
    11,
    *("ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "Gather", "Slice", "Split", "Squeeze"),
    *("Unsqueeze", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Softmax"),
    *("LogSoftmax", "Hardmax"),
)
def _axes_from_the_front(form: Form) -> None:
    for name in {"axis", "axes"} & form.given.keys():
        axes = np.array(form.known(name), np.int64)
        if (axes < 0).any():
            rank = len(form.sizes) + (axes.size if form.node.op_type == "Unsqueeze" else 0)
            form.given[name] = (axes % rank).tolist()


@down_from(13, "Squeeze")
def _squeeze_without_axes(form: Form) -> None:
    if form.known("axes") == []:
        del form.given["axes"]


@down_from(14, "Reshape")
def _zero_is_not_a_size(form: Form) -> ir.Value | None:
    """A 0 in the target now copies the input's size. An empty dimension is said as -1 instead."""
    if not form.given.pop("allowzero", 0):
        return None
    op, shape = form.op, form.given["shape"]
    if (known := contents(shape)) is not None:
        target, source = list(known.flat), dict(enumerate(dims(form.x) or ()))
        harmless = (sz.at_most(1, size) or size == source.get(i) for i, size in enumerate(target))
        if -1 in target or all(harmless):  # the standard allows no 0 beside a -1
            return None
        if constant(shape) is not None and form.x.dtype is not None:
            return op.constant(np.zeros(target), like=form.x)
    is_empty = op.Not(op.Cast(shape, to=ir.DataType.BOOL))
    form.given["shape"] = op.Sub(shape, op.Cast(is_empty, to=_INT64))
    return None


@down_from(15, "Shape")
def _part_of_a_shape(form: Form) -> ir.Value | None:
    start, end = form.given.pop("start", 0), form.given.pop("end", _END)
    if (start, end) == (0, _END):
        return None
    return form.op.Slice(form.op.Shape(form.x), starts=[start], ends=[end])


@down_from(10, "Slice")
def _no_steps(form: Form) -> None:
    if set(form.known("steps", [])) == {1}:
        del form.given["steps"]


@up_to(18, "Split")
def _count_outputs(form: Form) -> None:
    if "split" not in form.given:
        form.given["num_outputs"] = len(form.node.outputs)


@down_from(18, "Split")
def _uneven_parts(form: Form) -> None:
    """Without lengths the parts had to be equal, where now the last may be shorter."""
    if (count := form.given.pop("num_outputs", None)) is None:
        return
    op, along, sizes = form.op, form.known("axis", 0), dims(form.x)
    if sizes is not None and sz.exact_quotient(sizes[along], count) is not None:
        return
    if sizes is not None and isinstance(size := sizes[along], int):
        each = -(-size // count)
        form.given["split"] = [each] * (count - 1) + [size - each * (count - 1)]
        return
    whole = op.Gather(op.Shape(form.x), [along])
    part = op.Div(op.Add(whole, count - 1), count)
    rest = op.Sub(whole, op.Mul(part, count - 1))
    form.given["split"] = op.Concat(*[part] * (count - 1), rest, axis=0)


@up_to(11, "Pad")
def _fill_as_input(form: Form) -> None:
    if value := form.given.pop("value", 0):
        form.given["constant_value"] = value


@down_from(11, "Pad")
def _fill_as_attribute(form: Form) -> None:
    if "constant_value" in form.given:
        form.given["value"] = form.given.pop("constant_value")


@down_from(18, "Pad")
def _pad_every_axis(form: Form) -> None:
    if "axes" in form.given:
        form.given["pads"] = _spread(form, form.given["pads"], [0.0] * 2 * len(form.sizes))
        del form.given["axes"]


@down_from(19, "Pad")
def _wrap_by_gathering(form: Form) -> ir.Value | None:
    if form.known("mode") != "wrap":
        return None
    op, pads, result = form.op, form.known("pads"), form.x
    axes = form.known("axes") or range(len(pads) // 2)
    if min(pads, default=0) < 0:
        raise Blocked("it cannot have mode='wrap'")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            size = op.Gather(op.Shape(form.x), axis)
            positions = op.Mod(op.Range(-before, op.Add(size, after), 1), size)
            result = op.Gather(result, positions, axis=axis)
    return result


def _spread(form: Form, given: ir.Value, others: ir.Value | list[float]) -> ir.Value:
    """A list (or two, end to end) for the node's `axes` as one for all, filled from `others`."""
    op, rank = form.op, len(form.sizes)
    axes = [axis % rank for axis in form.known("axes")]
    count = rank if isinstance(others, ir.Value) else len(others)
    places = [axis + start for start in range(0, count, rank) for axis in axes]
    if not isinstance(others, ir.Value):
        if (known := constant(given)) is not None:
            filled = np.array(others, known.dtype)
            filled[places] = known
            return op.constant(filled)
        others = op.constant(others, like=given)
    order = [count + places.index(i) if i in places else i for i in range(count)]
    return op.Gather(op.Concat(others, given, axis=0), order)


@up_to(10, "Upsample")
def _upsample_as_resize(form: Form) -> Results | None:
    if form.target > 10:
        _explicit_coordinates(form)
    return form.build("Resize")


@up_to(11, "Resize")
def _explicit_coordinates(form: Form) -> None:
    form.given["coordinate_transformation_mode"] = "asymmetric"
    if form.target < 13:
        form.given["roi"] = np.zeros(0, np.float32)
    if form.known("mode", "nearest") != "nearest":
        return
    # Opset 10 leaves the rounding open. onnxruntime rounds down to enlarge, and up to shrink.
    scales = constant(s) if isinstance(s := form.given["scales"], ir.Value) else np.array(s)
    if scales is None and form.node.op_type == "Resize":
        raise Blocked("its rounding depends on 'scales', which is computed at run time")
    shrinks = scales is not None and bool((scales < 1).any())
    form.given["nearest_mode"] = "ceil" if shrinks else "floor"
    if scales is not None and shrinks and (scales > 1).any():
        settings = {**form.given, "scales": np.minimum(scales, 1)}
        form.given["X"] = form.op.Resize(**settings)
        form.given.update(scales=np.maximum(scales, 1), nearest_mode="floor")


@down_from(11, "Resize")
def _implicit_coordinates(form: Form) -> None:
    mode = form.known("mode", "nearest")
    rounds_down = form.given.pop("nearest_mode", None) == "floor"
    if form.given.pop("coordinate_transformation_mode", None) != "asymmetric" or mode == "cubic":
        raise Blocked("it has only asymmetric coordinates, and no cubic mode")
    if mode == "nearest" and not (rounds_down and min(form.known("scales") or [0]) >= 1):
        raise Blocked("its nearest mode can only enlarge, rounding down")
    form.given.pop("roi", None)


@up_to(13, "Resize")
def _empty_is_absent(form: Form) -> None:
    if form.known("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Blocked("it cannot have the mode 'tf_half_pixel_for_nn'")
    for name in ("roi", "scales"):
        if isinstance(value := form.given.get(name), ir.Value) and dims(value) == (0,):
            del form.given[name]


@down_from(13, "Resize")
def _absent_is_empty(form: Form) -> None:
    for name in ("roi", "scales"):
        form.given.setdefault(name, np.zeros(0, np.float32))


@down_from(18, "Resize")
def _resize_every_axis(form: Form) -> None:
    if "axes" not in form.given:
        return
    rank = len(form.sizes)
    for name, others in ("roi", [0.0] * rank + [1.0] * rank), ("scales", [1.0] * rank):
        if name in form.given and dims(form.given[name]) != (0,):
            form.given[name] = _spread(form, form.given[name], others)
    if "sizes" in form.given:
        form.given["sizes"] = _spread(form, form.given["sizes"], form.op.Shape(form.x))
    del form.given["axes"]


@down_from(19, "Resize")
def _no_symmetric_pixels(form: Form) -> None:
    if form.known("coordinate_transformation_mode") == "half_pixel_symmetric":
        raise Blocked("it cannot have the mode 'half_pixel_symmetric'")


@up_to(16, "RoiAlign")
def _keep_unshifted_pixels(form: Form) -> None:
    form.given["coordinate_transformation_mode"] = "output_half_pixel"


@down_from(16, "RoiAlign")
def _only_unshifted_pixels(form: Form) -> None:
    if form.given.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise Blocked("it cannot have the mode 'half_pixel'")


@up_to(20, "GridSample")
def _modes_for_any_rank(form: Form) -> None:
    if "mode" in form.given:
        form.given["mode"] = form.given["mode"].removeprefix("bi")


@down_from(20, "GridSample")
def _modes_for_images(form: Form) -> None:
    if len(form.sizes) != 4:
        raise Blocked("its input must have rank 4")
    if form.known("mode") in ("linear", "cubic"):
        form.given["mode"] = "bi" + form.given["mode"]


@up_to(11, "Scatter")
def _scatter_as_elements(form: Form) -> Results | None:
    return form.build("ScatterElements")


@down_from(18, "ScatterElements", "ScatterND")
def _only_sums_and_products(form: Form) -> None:
    if form.known("reduction") in ("max", "min"):
        raise Blocked(f"it cannot have reduction={form.known('reduction')!r}")


@down_from(29, "ScatterElements", "ScatterND")
def _older_reductions(form: Form) -> None:
    if form.known("reduction", "none") not in ("none", "add", "mul", "max", "min"):
        raise Blocked(f"it cannot have reduction={form.known('reduction')!r}")


@down_from(29, "GatherND", "ScatterND")
def _only_wide_indices(form: Form) -> ir.Value | None:
    if form.given["indices"].dtype != ir.DataType.INT32:
        return None
    op, node = form.op, form.node
    inputs = [form.x, op.Cast(form.given["indices"], to=_INT64), *node.inputs[2:]]
    op.opsets[""] = form.source  # it crosses the other changes in its turn
    return op.add("", node.op_type, inputs, list(node.attributes.values())).outputs[0]


@down_from(14, "Trilu")
def _triangle_by_mask(form: Form) -> ir.Value:
    op, shape = form.op, form.op.Shape(form.x)
    rows, columns = (op.Range(0, op.Gather(shape, axis), 1) for axis in (-2, -1))
    diagonal = op.Sub(columns, op.Unsqueeze(rows, axes=[1]))
    outside = op.Less if form.known("upper", 1) else op.Greater
    mask = outside(diagonal, form.given.get("k", 0))
    if form.x.dtype == ir.DataType.BOOL:  # onnxruntime has no Where for booleans
        return op.And(op.Not(mask), form.x)
    if form.x.dtype in (None, ir.DataType.STRING):
        raise Blocked("the op does not exist")
    return op.Where(mask, 0, form.x)


@up_to(9, "Scan")
def _scan_each_row(form: Form) -> Results:
    """Scan lost its batch axis: a second Scan passes along that."""
    op, (lengths, *operands) = form.op, form.node.inputs
    if lengths is not None:
        raise Blocked("it no longer has sequence_lens")
    rows = [ir.Value(name=op.names.fresh("row"), type=x.type) for x in operands if x is not None]
    count, inner = len(form.node.outputs), Builder({**op.opsets, "": form.target}, op.names)
    results = inner.Scan(
        *rows,
        body=copy_attribute(form.node.attributes["body"]),
        num_scan_inputs=form.known("num_scan_inputs"),
        scan_input_directions=form.known("directions"),
        outputs=count,
    )
    body = ir.Graph(rows, results, nodes=inner.nodes, name=op.names.fresh("each_row"))
    op.opsets[""] = form.target
    return op.Scan(*operands, body=body, num_scan_inputs=len(rows), outputs=count)
