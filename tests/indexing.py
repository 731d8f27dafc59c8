"""Random gathers and scatters, with valid feeds, for the tests of splitting and rewriting."""

import numpy as np

from tests.support import parse


def typed(name, shape, kind="float"):
    """A value's declaration."""
    return f"{kind}[{','.join(map(str, shape))}] {name}" if len(shape) else f"{kind} {name}"


def ints(*numbers):
    return np.array(numbers, np.int64)


def distinct(rng, shape, size, axis):
    """Indices below `size`, some negative, that do not repeat along an axis."""
    full = [size if d == axis else n for d, n in enumerate(shape)]
    chosen = rng.random(full).argsort(axis).take(range(shape[axis]), axis)
    return chosen - size * rng.integers(0, 2, chosen.shape)


def concatenated(op, data, outer, components, *, attributes="", symbolic=False, seed=0):
    """A GatherND or ScatterND whose components are inputs (None) or ranges along those axes.

    Each set of indices that differ only along the last of `outer` is distinct.
    """
    rng = np.random.default_rng(seed)
    feeds = {"x": rng.normal(size=data).astype(np.float32)}
    lines, weights = [], {"zero": np.int64(0), "one": np.int64(1)}
    names = {size: f"n{size}" if symbolic else size for size in (*data, *outer)}
    declared = [typed("x", [names[n] for n in data])]
    given = components.index(None)
    for position, along in enumerate(components):
        if along is None:
            feeds[f"c{position}"] = distinct(rng, outer, data[position], len(outer) - 1)[..., None]
            declared.append(typed(f"c{position}", [*(names[n] for n in outer), 1], "int64"))
            continue
        weights[f"at{position}"] = np.int64(along)
        weights[f"axes{position}"] = ints(*(d for d in range(len(outer) + 1) if d != along))
        lines.append(f"""
            n{position} = Gather(shape, at{position})
            r{position} = Range(zero, n{position}, one)
            u{position} = Unsqueeze(r{position}, axes{position})
            c{position} = Expand(u{position}, shape)""")
    slices = (*outer, *data[len(components) :])
    if op == "ScatterND":
        feeds["u"] = rng.normal(size=slices).astype(np.float32)
        declared.append(typed("u", [names[n] for n in slices]))
    result = [names[n] for n in (data if op == "ScatterND" else slices)]
    text = f"""({", ".join(declared)}) => ({typed("y", result)}) {{
        shape = Shape(c{given}) {"".join(lines)}
        i = Concat<axis=-1>({", ".join(f"c{p}" for p in range(len(components)))})
        y = {op}{attributes}(x, i{", u" if op == "ScatterND" else ""})
    }}"""
    return parse(text, **weights), feeds


def random_indexing(op, seed):
    """One node of that op on random shapes, and feeds for it."""
    rng = np.random.default_rng(seed)
    data = [int(n) for n in rng.integers(2, 6, rng.integers(1, 4))]
    axis = int(rng.integers(len(data)))
    attributes = [f"axis={axis - len(data) * int(rng.integers(2))}"]
    outer = [int(n) for n in rng.integers(1, 5, rng.integers(0, 3))]
    if op == "Gather":
        indices = rng.integers(-data[axis], data[axis], outer)
        slices = [*data[:axis], *outer, *data[axis + 1 :]]
    elif op.endswith("Elements"):
        slices = [n if rng.random() < 0.6 else int(rng.integers(1, n + 1)) for n in data]
        indices = distinct(rng, slices, data[axis], axis).astype(rng.choice(["int32", "int64"]))
    else:
        batch = axis if op == "GatherND" else 0
        addressed = data[batch : batch + rng.integers(1, len(data) - batch + 1)]
        outer = [*data[:batch], *outer]
        if op == "ScatterND":
            outer = [int(rng.integers(1, np.prod(addressed) + 1)), 1][: rng.integers(1, 3)]
            flat = rng.permutation(np.prod(addressed))[: outer[0]].reshape(outer)
        else:
            flat = rng.integers(0, np.prod(addressed), outer)
        indices = np.stack(np.unravel_index(flat, addressed), -1)
        indices = indices - ints(*addressed) * rng.integers(0, 2, indices.shape)
        slices = [*outer, *data[batch + len(addressed) :]]
        attributes = [f"batch_dims={batch}"] if batch else []
    feeds = {"x": rng.normal(size=data).astype(np.float32), "i": np.asarray(indices)}
    if op.startswith("Scatter"):
        feeds["u"] = rng.normal(size=slices).astype(np.float32)
        attributes.append(f'reduction="{rng.choice(["none", "none", "add", "mul", "max"])}"')
    kinds = {name: array.dtype.name.replace("float32", "float") for name, array in feeds.items()}
    declared = ", ".join(typed(name, array.shape, kinds[name]) for name, array in feeds.items())
    call = f"{op}<{', '.join(attributes)}>" if attributes else op
    result = typed("y", data if "u" in feeds else slices)
    return parse(f"({declared}) => ({result}) {{ y = {call}({', '.join(feeds)}) }}"), feeds


OPS = ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"]
