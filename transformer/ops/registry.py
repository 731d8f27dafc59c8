"""The table of ops. Each module of this package adds its own, and all are loaded on first use."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache

import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, is_random, opset
from shardwright.graph.values import dims
from shardwright.ops.factors import FactorRule, opaque
from shardwright.ops.local import LocalForm

Describe = Callable[[ir.Node], FactorRule | None]

_RULES: dict[tuple[str, str], dict[int, Describe]] = {}
_LOCAL_FORMS: dict[tuple[str, str], LocalForm] = {}


def factors(*op_types: str, domain: str = "", since: int = 1) -> Callable[[Describe], Describe]:
    """Register ops' factor rule, from that opset on. It sees only nodes whose ranks are known.

    A rule that returns None, or raises `NotConstant`, gives the node whole operands.
    """

    def register(describe: Describe) -> Describe:
        for op_type in op_types:
            _RULES.setdefault((domain, op_type), {})[since] = describe
        return describe

    return register


def local_form(*op_types: str, domain: str = "") -> Callable[[LocalForm], LocalForm]:
    """Register what a device runs in place of the op itself when one of its factors is split."""

    def register(form: LocalForm) -> LocalForm:
        _LOCAL_FORMS.update({(domain, op_type): form for op_type in op_types})
        return form

    return register


@cache
def _load() -> None:
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


@cache
def _describer(domain: str, op_type: str, version: int) -> Describe | None:
    _load()
    versions = _RULES.get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= version), default=0))


def factor_rule(node: ir.Node) -> FactorRule:
    """A node's rule. Where none is known to be right, every operand and result is whole."""
    describe = _describer(node.domain, node.op_type, opset(node))
    if is_random(node):
        return opaque(node, f"{node.op_type} draws random numbers")
    if describe is None:
        return opaque(node, f"{node.op_type} has no rule")
    if any(v is not None and v.name and dims(v) is None for v in (*node.inputs, *node.outputs)):
        return opaque(node, f"a rank at {node.op_type} is not known")
    try:
        rule = describe(node)
    except NotConstant:
        return opaque(node, f"a setting of {node.op_type} is computed at run time")
    except (IndexError, ValueError):
        rule = None  # an invalid node: onnxruntime will say what is wrong with it
    return rule or opaque(node, f"{node.op_type} has no rule for this case")


def local_form_of(node: ir.Node) -> LocalForm | None:
    """An op's local form, if it needs one."""
    _load()
    return _LOCAL_FORMS.get((node.domain, node.op_type))
