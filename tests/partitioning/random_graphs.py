"""Random graphs, meshes and annotations, drawn from one seed."""

import math
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MESHES = [{"a": 2}, {"a": 3}, {"a": 4}, {"a": 2, "b": 2}, {"a": 2, "b": 3}, {"pp": 2, "a": 2}]
STATIC = [1, 2, 3, 4, 5, 6, 8, 12]


class RandomGraph:
    """Shapes hold numbers and the symbols `n` and `m`; a product of them is a tuple."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.opset = self.random.choice([13, 18, 21])
        self.nodes, self.weights, self.inputs, self.shapes = [], [], [], {}
        self.live = [self.operand(self.new_shape(), weight=False)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(1, 9)):
            x = self.random.choice(self.live[-3:])
            if result := self.random.choice(steps)(x, list(self.shapes[x])):
                self.live.append(result)

    def new_shape(self):
        choices = [*STATIC, "n", "n", "m"]
        return [self.random.choice(choices) for _ in range(self.random.randint(1, 3))]

    def operand(self, shape, weight=None):
        """An existing value of that shape, or a new input or weight."""
        alike = [name for name, its in self.shapes.items() if its == shape]
        if alike and weight is None and self.random.random() < 0.5:
            return self.random.choice(alike)
        if any(isinstance(size, tuple) for size in shape):
            return self.random.choice(alike) if alike else None
        name = f"v{len(self.shapes)}"
        self.shapes[name] = shape
        if weight is not False and all(isinstance(size, int) for size in shape):
            array = self.rng.normal(size=shape).astype(np.float32)
            self.weights.append(numpy_helper.from_array(array, name))
        else:
            self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def integers(self, values):
        name = f"c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def add(self, op_type, inputs, *shapes, **attributes):
        if None in inputs:
            return None
        names = [f"t{len(self.nodes)}_{index}" for index in range(len(shapes))]
        self.nodes.append(
            helper.make_node(op_type, inputs, names, f"n{len(self.nodes)}", **attributes)
        )
        self.shapes.update((n, s) for n, s in zip(names, shapes, strict=True) if s is not None)
        return self.random.choice(names)

    def axis(self, shape, static=False):
        axes = [i for i, size in enumerate(shape) if not static or isinstance(size, int)]
        return self.random.choice(axes) if axes else None

    def step_unary(self, x, shape):
        return self.add(self.random.choice(["Tanh", "Neg", "Relu", "Identity"]), [x], shape)

    def step_binary(self, x, shape):
        kept = shape[self.random.choice([0, 0, self.random.randint(0, len(shape))]) :]
        pair = [x, self.operand([size if self.random.random() < 0.8 else 1 for size in kept])]
        self.random.shuffle(pair)
        return self.add(self.random.choice(["Add", "Add", "Sub", "Mul", "Max"]), pair, shape)

    def step_matmul(self, x, shape):
        if shape:
            width = self.random.choice(STATIC)
            batch = shape[:-2] if self.random.random() < 0.3 else []
            return self.add(
                "MatMul", [x, self.operand([*batch, shape[-1], width])], [*shape[:-1], width]
            )

    def step_two_products(self, x, shape):
        """Both may be partial sums, on one stage or on two."""
        if shape and isinstance(width := shape[-1], int):
            pair = [self.add("MatMul", [x, self.operand([width, width])], shape) for _ in range(2)]
            return self.add(self.random.choice(["Add", "Sub", "Sum"]), pair, shape)

    def step_gemm(self, x, shape):
        if len(shape) == 2:
            width = self.random.choice(STATIC)
            operands = [x, self.operand([width, shape[1]]), self.operand([width])]
            return self.add("Gemm", operands, [shape[0], width], transB=1, beta=0.5)

    def step_transpose(self, x, shape):
        if shape:
            perm = self.random.sample(range(len(shape)), len(shape))
            return self.add("Transpose", [x], [shape[i] for i in perm], perm=perm)

    def step_merge(self, x, shape):
        if len(shape) > 1:
            at = self.random.randrange(len(shape) - 1)
            pair = shape[at : at + 2]
            merged = math.prod(pair) if all(isinstance(s, int) for s in pair) else tuple(pair)
            result = [*shape[:at], merged, *shape[at + 2 :]]
            return self.add("Reshape", [x, self.target(x, shape, at, [-1], 2)], result)

    def step_unmerge(self, x, shape):
        if len(shape) < 5 and (at := self.axis(shape, static=True)) is not None:
            major = self.random.choice([d for d in range(1, shape[at] + 1) if shape[at] % d == 0])
            pair = [major, shape[at] // major]
            result = [*shape[:at], *pair, *shape[at + 1 :]]
            return self.add("Reshape", [x, self.target(x, shape, at, pair, 1)], result)

    def target(self, x, shape, at, sizes, replaced):
        """A shape computed in the graph, as exporters write it."""
        whole = self.add("Shape", [x], None)
        before = self.add("Slice", [whole, self.integers([0]), self.integers([at])], None)
        after = self.add("Slice", [whole, self.integers([at + replaced]), self.integers([9])], None)
        return self.add("Concat", [before, self.integers(sizes), after], None, axis=0)

    def step_expand(self, x, shape):
        if len(shape) < 4:
            at, count = self.random.randint(0, len(shape)), self.random.randint(2, 4)
            thin = self.add("Unsqueeze", [x, self.integers([at])], [*shape[:at], 1, *shape[at:]])
            sizes = self.integers([count, *[1] * (len(shape) - at)])
            return self.add("Expand", [thin, sizes], [*shape[:at], count, *shape[at:]])

    def step_reduce(self, x, shape):
        if shape:
            axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
            keep = self.random.randint(0, 1)
            result = [1 if i in axes else s for i, s in enumerate(shape) if keep or i not in axes]
            kind = self.random.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp"])
            if self.opset >= 18 or kind == "ReduceSum":
                return self.add(kind, [x, self.integers(axes)], result, keepdims=keep)
            return self.add(kind, [x], result, axes=axes, keepdims=keep)

    def step_softmax(self, x, shape):
        if shape:
            return self.add("Softmax", [x], shape, axis=self.axis(shape))

    def step_cumsum(self, x, shape):
        if shape:
            reverse, exclusive = self.random.randint(0, 1), self.random.randint(0, 1)
            operands = [x, self.integers(self.axis(shape))]
            return self.add("CumSum", operands, shape, reverse=reverse, exclusive=exclusive)

    def step_concat(self, x, shape):
        if (at := self.axis(shape)) is not None:
            other = [*shape[:at], self.random.choice([shape[at], 3, "m"]), *shape[at + 1 :]]
            static = isinstance(shape[at], int) and isinstance(other[at], int)
            joined = shape[at] + other[at] if static else ("joined", len(self.nodes))
            result = [*shape[:at], joined, *shape[at + 1 :]]
            return self.add("Concat", [x, self.operand(other)], result, axis=at)

    def step_split(self, x, shape):
        if (at := self.axis(shape, static=True)) is not None and shape[at] > 1:
            first = self.random.randint(1, shape[at] - 1)
            lengths = [first, shape[at] - first]
            results = [[*shape[:at], length, *shape[at + 1 :]] for length in lengths]
            return self.add("Split", [x, self.integers(lengths)], *results, axis=at)

    def step_slice(self, x, shape):
        if (at := self.axis(shape)) is None:
            return None
        start, stop, step, length = 0, 2, 1, ("cut", len(self.nodes))
        if isinstance(shape[at], int):
            start, step = self.random.randrange(shape[at]), self.random.choice([1, 1, 2])
            stop = self.random.randint(start + 1, shape[at])
            length = len(range(start, stop, step))
        elif self.random.random() < 0.5:
            start, stop = -2, 2**62
        bounds = [self.integers([number]) for number in (start, stop, at, step)]
        return self.add("Slice", [x, *bounds], [*shape[:at], length, *shape[at + 1 :]])

    def step_gather(self, x, shape):
        if (at := self.axis(shape)) is not None:
            size = shape[at] if isinstance(shape[at], int) else 1
            picked = self.rng.integers(-size, size, self.random.choice([[], [3]]))
            result = [*shape[:at], *picked.shape, *shape[at + 1 :]]
            return self.add("Gather", [x, self.integers(picked)], result, axis=at)

    def step_pad(self, x, shape):
        if (at := self.axis(shape, static=True)) is not None:
            pads = [0] * (2 * len(shape))
            pads[at], pads[at + len(shape)] = self.random.randint(0, 2), self.random.randint(0, 2)
            result = [*shape[:at], shape[at] + sum(pads), *shape[at + 1 :]]
            return self.add("Pad", [x, self.integers(pads)], result)

    def model(self):
        names = dict.fromkeys([self.live[-1], self.random.choice(self.live)])
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.weights)
        opsets = [onnx.OperatorSetIdProto(version=self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def plan(self):
        """A mesh, specs and stages."""
        mesh = self.random.choice(MESHES)
        names = self.random.sample(
            list(self.shapes), min(self.random.randint(1, 4), len(self.shapes))
        )
        staged = [node.name for node in self.nodes if "pp" in mesh and self.random.random() < 0.3]
        stages = {name: self.random.choice([0, 1, 1, -1]) for name in staged}
        return mesh, {name: self.spec(self.shapes[name], mesh) for name in names}, stages

    def spec(self, shape, mesh):
        axes = [[] for _ in shape]
        for name in self.random.sample(list(mesh), len(mesh)):
            if shape and name != "pp" and self.random.random() < 0.8:
                self.random.choice(axes).append(name)
        return ", ".join(self.entry(*pair, mesh) for pair in zip(shape, axes, strict=True))

    def entry(self, size, axes, mesh):
        if not axes:
            return self.random.choice("_?")
        names, kind = "+".join(axes), self.random.random()
        if not isinstance(size, int) or kind < 0.55:
            return names + self.random.choice(["", "", "?"])
        count = math.prod(mesh[axis] for axis in axes)
        edges = [0, *sorted(self.random.randint(0, size) for _ in range(count - 1)), size]
        if kind < 0.7:
            return f"({size}:{names}[{','.join(map(str, np.diff(edges)))}])"
        if kind < 0.8:
            ranges = [f"{max(edges[i] - 1, 0)}:{edges[i + 1]}" for i in range(count)]
            self.random.shuffle(ranges)
            return f"({size}:{names}[{','.join(ranges)}])"
        if kind < 0.9:
            major = self.random.choice([d for d in range(1, size + 1) if size % d == 0])
            return f"({major}, {size // major}:{names})"
        return f"({size // 2}:{names}) | ({size - size // 2}:{names})"
