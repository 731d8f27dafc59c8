"""How the ops that compute changed between opsets."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.graph.values import constant, dims
from shardwright.rules.opsets.definitions import expand_definition
from shardwright.rules.opsets.form import Blocked, Form, Results, down_from, up_to

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_PLAIN_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
_MAPPED_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")


@up_to(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", "Gemm")
def _broadcast_from_the_end(form: Form) -> None:
    """The second operand was once aligned at `axis`."""
    along, second = form.given.pop("axis", None), form.node.inputs[1]
    if not form.given.pop("broadcast", 0) or along is None:
        return
    if (sizes := dims(second)) is None:
        raise Blocked("the rank of its second input is not known")
    if missing := len(form.sizes) - along % len(form.sizes) - len(sizes):
        (name,) = [name for name, value in form.given.items() if value is second][-1:]
        form.given[name] = form.op.Unsqueeze(second, axes=[len(sizes) + i for i in range(missing)])


@up_to(7, "PRelu")
def _slope_for_each_channel(form: Form) -> None:
    slope = form.given["slope"]
    if len(dims(slope) or ()) == 1 and len(form.sizes) > 2:
        form.given["slope"] = form.op.Unsqueeze(slope, axes=list(range(1, len(form.sizes) - 1)))


@up_to(7, "BatchNormalization", "Dropout")
def _no_test_flag(form: Form) -> None:
    form.given.pop("is_test", None)


@up_to(14, "BatchNormalization")
def _only_inference_outputs(form: Form) -> None:
    if any(value.name for value in form.node.outputs[1:]):
        raise Blocked("its training outputs have another meaning")


@down_from(12, "Dropout")
def _only_inference(form: Form) -> Results:
    """It does nothing then. onnxruntime's older kernel fills the mask with false, so it goes."""
    if np.any(form.known("training_mode", False)):
        raise Blocked("it has no training mode")
    op = form.op
    return [op.Identity(form.x), op.Expand(True, op.Shape(form.x))][: len(form.node.outputs)]


@up_to(13, *_SOFTMAXES)
def _over_one_axis(form: Form) -> ir.Value | None:
    """It once worked on all the axes from `axis` on, taken as one."""
    op, along, sizes = form.op, form.known("axis", 1), dims(form.x)
    if along == -1 or (sizes is not None and all(s == 1 for s in sizes[along:][1:])):
        form.given["axis"] = along
        return None
    rows = op.node(form.node.op_type, [op.Flatten(form.x, axis=along)], {"axis": 1}).outputs[0]
    return op.Reshape(rows, op.Shape(form.x), allowzero=1)


@down_from(13, *_SOFTMAXES)
def _over_the_last_axis(form: Form) -> ir.Value | None:
    op, along = form.op, form.known("axis", -1)
    if along in (-1, len(dims(form.x) or ()) - 1):
        form.given["axis"] = along
        return None
    perm = list(range(len(form.sizes)))
    perm[along], perm[-1] = perm[-1], perm[along]
    last = op.node(form.node.op_type, [op.Transpose(form.x, perm=perm)], {"axis": len(perm) - 1})
    return op.Transpose(last.outputs[0], perm=perm)


@down_from(13, "ReduceSum")
@down_from(18, *_PLAIN_REDUCTIONS, *_MAPPED_REDUCTIONS)
def _no_axes_means_all(form: Form) -> ir.Value | None:
    skips = form.given.pop("noop_with_empty_axes", 0)
    if form.known("axes", []) != []:
        return None
    form.given.pop("axes", None)
    if not skips:
        return None
    single = form.op.Unsqueeze(form.x, axes=[0])  # ReduceL1 and its like still map each element
    return form.op.node(form.node.op_type, [single], {"axes": [0], "keepdims": 0}).outputs[0]


@down_from(11, "Clip")
def _bounds_as_attributes(form: Form) -> ir.Value | None:
    bounds = {name: form.given[name] for name in ("min", "max") if name in form.given}
    fixed = all(constant(bound) is not None for bound in bounds.values())
    if fixed and len(bounds) == 2 and form.x.dtype == ir.DataType.FLOAT:
        return None
    result = form.op.Max(form.x, bounds["min"]) if "min" in bounds else form.x
    return form.op.Min(result, bounds["max"]) if "max" in bounds else result


@up_to(11, "Clip")
def _bounds_as_inputs(form: Form) -> None:
    if form.x.dtype is None:
        raise Blocked("the type of its input is not known")
    with np.errstate(over="ignore"):
        for name in [name for name in ("min", "max") if name in form.given]:
            form.given[name] = form.op.constant(form.given[name], like=form.x)


@down_from(14, "Relu")
def _integer_relu(form: Form) -> ir.Value | None:
    return form.op.Max(form.x, 0) if form.x.dtype and form.x.dtype.is_integer() else None


@down_from(11, "Gemm")
def _bias_is_required(form: Form) -> None:
    form.given.setdefault("C", 0)


@down_from(29, "Gemm")
def _only_matrices(form: Form) -> None:
    if len(form.sizes) != 2:
        raise Blocked("its first input must have rank 2")


@down_from(28, "Mod")
def _floats_only_truncate(form: Form) -> None:
    if not form.known("fmod", 0) and form.x.dtype and form.x.dtype.is_floating_point():
        raise Blocked("it needs fmod=1 for floating-point inputs")


@up_to(10, "TopK")
def _count_as_input(form: Form) -> None:
    form.given["K"] = [form.given.pop("k")]


@down_from(10, "TopK")
def _count_as_attribute(form: Form) -> None:
    form.given["k"] = form.given.pop("K")


@down_from(19, "AveragePool")
@down_from(18, "LpPool")
@down_from(10, "MaxPool")
def _no_dilations(form: Form) -> None:
    if set(form.known("dilations", [])) == {1}:
        del form.given["dilations"]


@down_from(22, "AveragePool", "MaxPool")
def _no_window_starts_in_the_padding(form: Form) -> None:
    """`ceil_mode` once counted such a window. If it adds no other, the node does without it."""
    source, result = dims(form.x), dims(form.node.outputs[0])
    if not form.known("ceil_mode") or not source or not result or "auto_pad" in form.given:
        return
    kernel = form.known("kernel_shape")
    count, ones = len(kernel), [1] * len(kernel)
    pads = form.known("pads", [0] * 2 * count)
    strides, dilations = form.known("strides", ones), form.known("dilations", ones)
    for i in range(count):
        room = source[2 + i] + pads[i] + pads[count + i] - (kernel[i] - 1) * dilations[i] - 1
        if result[2 + i] != room // strides[i] + 1:
            return
    del form.given["ceil_mode"]


@down_from(29, "MeanVarianceNormalization")
def _state_the_axes(form: Form) -> None:
    form.given.setdefault("axes", [0, 2, 3])  # onnx.checker fails on the older body without them


@up_to(29, "HammingWindow")
def _keep_the_old_coefficients(form: Form) -> None:
    form.given.update(alpha=25 / 46, beta=21 / 46)


@down_from(29, "HammingWindow")
def _fixed_coefficients(form: Form) -> None:
    raise Blocked("its coefficients are fixed at 25/46 and 21/46")


@up_to(20, "DFT")
def _keep_the_first_axis(form: Form) -> None:
    form.given.setdefault("axis", 1)


@down_from(20, "DFT")
def _keep_the_last_axis(form: Form) -> None:
    form.given["axis"] = form.known("axis", -2) % len(form.sizes)


@down_from(17, "LayerNormalization")
def _spell_out_layer_norm(form: Form) -> Results:
    """The standard's body takes the variance as E[x²] - E[x]², which cancels if the mean is big."""
    op, along = form.op, form.known("axis", -1)
    axes = list(range(along - len(form.sizes) if along >= 0 else along, 0))
    stash = ir.DataType(form.known("stash_type", 1))
    if form.x.dtype is None:
        raise Blocked("the type of its input is not known")
    # onnxruntime does not narrow float64 to the stash type either.
    working = form.x.dtype if form.x.dtype == ir.DataType.DOUBLE else stash

    def cast(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else op.Cast(value, to=dtype)

    x = cast(form.x, working)
    mean = op.ReduceMean(x, axes=axes)
    centered = op.Sub(x, mean)
    variance = op.ReduceMean(op.Pow(centered, op.constant(2, like=x)), axes=axes)
    deviation = op.Sqrt(op.Add(variance, form.known("epsilon", 1e-5)))
    y = op.Mul(cast(op.Div(centered, deviation), form.x.dtype), form.given["Scale"])
    y = op.Add(y, form.given["B"]) if "B" in form.given else y
    if len(form.node.outputs) == 1:
        return y
    return [y, cast(mean, stash), cast(op.Reciprocal(deviation), stash)]


@up_to(21, "GroupNormalization")
def _scales_were_for_groups(form: Form) -> Results:
    if (body := expand_definition(form.node, form.op)) is None or body[0] is None:
        raise Blocked("its scale and bias are for each channel, not each group")
    return body[0]


@down_from(24, "Attention")
def _mask_spans_all_keys(form: Form) -> None:
    mask, keys = dims(form.given.get("attn_mask")), dims(form.given["K"])
    past = dims(form.given.get("past_key"))
    if mask and keys and mask[-1] != keys[-2] + (past[-2] if past else 0):
        raise Blocked("its mask must be as long as the keys")


@down_from(19, "Cast", "CastLike", "QuantizeLinear")
def _nothing_to_saturate(form: Form) -> None:
    form.given.pop("saturate", None)  # it is about float8, which the types' check refuses


@down_from(24, "Cast", "CastLike")
def _nothing_to_round(form: Form) -> None:
    form.given.pop("round_mode", None)  # it is about float8e8m0, likewise


@down_from(23, "QuantizeLinear", "DequantizeLinear")
def _computes_in_the_type_of_the_scale(form: Form) -> None:
    name = "precision" if form.node.op_type == "QuantizeLinear" else "output_dtype"
    scale = form.node.inputs[1]
    if scale is not None and form.given.get(name) == scale.dtype:
        del form.given[name]


@down_from(21, "QuantizeLinear")
def _type_from_the_zero_point(form: Form) -> None:
    dtype, op = form.given.pop("output_dtype", 0), form.op
    if dtype and "y_zero_point" not in form.given:
        zero = op.constant(0, dtype=ir.DataType(dtype))
        form.given["y_zero_point"] = op.Expand(zero, op.Shape(form.given["y_scale"]))


@down_from(13, "QuantizeLinear", "DequantizeLinear")
def _one_scale(form: Form) -> None:
    if dims(form.node.inputs[1]) not in ((), (1,)):
        raise Blocked("it has only one scale for the whole tensor")
    form.given.pop("axis", None)


@down_from(18, "OptionalGetElement", "OptionalHasElement")
def _plain_values_are_present(form: Form) -> ir.Value | None:
    value = form.given.get("input")
    if value is not None and isinstance(value.type, ir.OptionalType | None):
        return None
    asks = form.node.op_type == "OptionalHasElement"
    return form.op.constant(value is not None) if asks else value
