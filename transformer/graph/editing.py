"""Changing a graph without losing names, types, metadata or annotations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from shardwright.graph.builder import Builder, copy_attribute
from shardwright.graph.builder import detach as detach
from shardwright.graph.internals import link_before, listed, move_readers, notes, unlink
from shardwright.graph.nodes import all_values, bodies, reads, subgraphs
from shardwright.graph.values import CONTENTS, SHARDING, STAGE, sharding_of, stage_of


def replace(node: ir.Node, results: Sequence[ir.Value | None], op: Builder) -> None:
    """Put the builder's nodes in a node's place, and `results` in the place of its outputs."""
    pairs = zip(node.outputs, results, strict=False)
    redirect([(old, new) for old, new in pairs if new is not None], op, like=node, before=node)
    remove(node)


def redirect(
    pairs: Iterable[tuple[ir.Value, ir.Value]], op: Builder, *, like: ir.Node, before: ir.Node
) -> None:
    """Insert the builder's nodes, and make the readers of each old value read its new one.

    A new value takes over the old one's name. An existing value keeps its own, behind an Identity
    if the old one was a graph output or had another sharding. The new nodes get the metadata and
    the stage of `like`, and the one that makes the first result gets its name.
    """
    heir = None
    unnamed = {value for new in op.nodes for value in new.outputs}
    for old, result in pairs:
        if not old.name and not is_used(old):
            continue  # an optional result that was left out
        if result in unnamed and sharding_of(result) is not None:
            pinned = sharding_of(old) not in (None, sharding_of(result))
        else:
            pinned = result not in unnamed and is_pinned(old, result)
        if pinned:
            result = op.Identity(result)
            unnamed.add(result)
        if result in unnamed:
            unnamed.remove(result)
            inherit(result, old)
            heir = heir or result.producer()
        move_uses(old, result)
    own = bodies(like)
    props, stage = like._metadata_props or {}, stage_of(like)
    for new in op.nodes:
        if own and not set(map(id, own)).isdisjoint(map(id, bodies(new))):
            # The old node's subgraphs are taken apart when it goes.
            new.attributes.update({k: copy_attribute(a) for k, a in new.attributes.items()})
        for key, text in props.items():
            new.metadata_props.setdefault(key, text)
        if stage is not None:
            new.meta.setdefault(STAGE, stage)
    if heir is not None:
        heir.name, heir.doc_string = like.name or heir.name, like.doc_string
    link_before(before, op.nodes)


def is_pinned(old: ir.Value, new: ir.Value) -> bool:
    """Whether an existing value cannot simply stand in for another: a name or sharding is lost."""
    return old.is_graph_output() or sharding_of(old) not in (None, sharding_of(new))


def inherit(new: ir.Value, old: ir.Value) -> None:
    """Give a value the name of the one that it replaces, and all that is known about that."""
    new.name, new.doc_string = old.name, old.doc_string
    new.type = new.type or old.type
    if old.shape is not None and not _contradict(new.shape, old.shape):
        new.shape = old.shape
    if old._metadata_props:
        new.metadata_props.update(old.metadata_props)
    for key, entry in notes(old).items():
        if key != CONTENTS and (key != SHARDING or new.shape is old.shape):
            new.meta[key] = entry


def _contradict(a: ir.Shape | None, b: ir.Shape) -> bool:
    if a is None or a._dims == b._dims:
        return False
    if len(a) != len(b):
        return True
    pairs = zip(a, b, strict=True)
    return any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs)


def move_uses(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads one value, and the graph that returns it, use another."""
    while old.is_graph_output() and old.graph is not None:
        old.graph.outputs[old.graph.outputs.index(old)] = new
    move_readers(old, new)


def remove(node: ir.Node) -> None:
    """Take a node out of its graph, in constant time."""
    detach(node)
    unlink(node)


def is_used(value: ir.Value) -> bool:
    """Whether anything reads the value, or its graph returns it."""
    return bool(value._uses) or value._is_graph_output


def remove_with_operands(node: ir.Node) -> list[ir.Node]:
    """Remove a node, and whatever only it needed. Return the others that went."""
    operands = reads(node)
    remove(node)
    return remove_if_unused(operands)


def remove_if_unused(values: Iterable[ir.Value]) -> list[ir.Node]:
    """Remove whatever made these values, and what made its inputs in turn, if nothing needs it."""
    pending, removed = list(values), []
    while pending:
        value = pending.pop()
        if is_used(value) or (graph := value.graph) is None:
            continue
        if (node := value._producer) is None:
            if value.is_initializer() and not value.is_graph_input() and value.name:
                graph.initializers.pop(value.name)
        elif len(node._outputs) == 1 or not any(map(is_used, node._outputs)):
            pending += reads(node)
            remove(node)
            removed.append(node)
    return removed


def remove_dead_code(graph: ir.Graph) -> None:
    """Remove the nodes and initializers that no output depends on, in subgraphs too."""
    for body in subgraphs(listed(graph)):
        remove_dead_code(body)
    remove_if_unused([value for value in all_values(graph) if not value._uses])
