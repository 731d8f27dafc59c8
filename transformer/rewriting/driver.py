"""Applies rules to a model until none matches, in time linear in the graph."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder, with_operators
from shardwright.graph.names import Names
from shardwright.graph.nodes import NotConstant, bodies
from shardwright.graph.origins import nested_nodes
from shardwright.graph.shapes.inference import DECLARED_DOMAINS
from shardwright.rewriting.ordering import Order
from shardwright.rewriting.rule import ANY_OP, Declined, Rule, call_rule, pair_results
from shardwright.rewriting.scopes import Scope, infer_everywhere, scopes

RaiseOpset = Callable[[ir.Model, int], object]

_DEEPEST = 200
"""Rewrites in a row that consume only what rewrites made; past this, the rules loop."""

_PACKAGE = Path(__file__).parents[1]


class Application(NamedTuple):
    """One change: the rule, and the node that it replaced, unless it took the whole model."""

    rule: str
    node: str | None = None
    op_type: str | None = None
    value: str | None = None


class Miss(NamedTuple):
    """The node at which a rule came nearest to applying."""

    node: str | None
    declined: Declined


class LimitReached(Exception):
    """As many changes were made as were asked for. The model is whole."""


class _Lineage(NamedTuple):
    depth: int
    rules: frozenset[str]


@lru_cache(maxsize=256)
def _first_lineage(rule: str) -> _Lineage:
    return _Lineage(1, frozenset([rule]))


class _OpsetRaised(Exception):
    """The whole model was converted, so every node that was waiting is stale."""


class Rewriter:
    """Makes every change that rules ask for in one model, and keeps the record of them.

    `raise_opset` converts the model in place when a replacement needs a later opset. With `limit`,
    `LimitReached` is raised in place of any change past that many.
    """

    def __init__(
        self, model: ir.Model, raise_opset: RaiseOpset | None = None, limit: int | None = None
    ) -> None:
        self.model = model
        self.counts: Counter[str] = Counter()
        self.misses: dict[str, Miss] = {}
        self.applications: list[Application] = []
        self.retyped = False
        """Whether a result may have changed type or shape, and so those that follow from it."""
        self._raise_opset, self._limit = raise_opset, limit
        self._forget()

    def _forget(self) -> None:
        self._names: Names | None = None
        self._order = Order()
        self._lineage: dict[ir.Node, _Lineage] = {}

    def builder(self, scope: Scope) -> Builder:
        """A builder of nodes for the main graph or for a function."""
        self._names = self._names or Names.of(self.model)
        return Builder(self.model.opset_imports | scope.opset_imports, self._names)

    def change_model(self, name: str, change: Callable[[], int | Declined]) -> None:
        """Make one change that is not a node's replacement. It returns what it counts as."""
        self._check_limit()
        try:
            result = change()
        except ShardwrightError:
            raise
        except Exception as error:
            raise ShardwrightError(f"the rule {name} failed: {describe_error(error)}") from error
        self._forget()
        if isinstance(result, Declined):
            self.misses[name] = Miss(None, result)
        elif result:
            self.counts[name] += result
            self.applications.append(Application(name))

    def apply(self, rules: Sequence[Rule]) -> None:
        """Apply rules together until none matches. At one node, the first that matches wins."""
        self._lineage = {}
        while self.sweep(rules):
            pass

    def sweep(self, rules: Sequence[Rule]) -> bool:
        """Try the rules at each node in order, and at what they make. Say if anything changed."""
        index, before = _Index(rules), len(self.applications)
        try:
            for scope in scopes(self.model):
                self._sweep(index, scope)
        except _OpsetRaised:
            return True
        return len(self.applications) > before

    def _sweep(self, index: _Index, scope: Scope) -> None:
        pending = [node for node in nested_nodes(scope.graph) if index[node.op_identifier()]]
        if not pending:
            return
        pending.reverse()
        op = self.builder(scope)
        with with_operators(op):
            while pending:
                node = pending.pop()
                for rule in index[node.op_identifier()] if node.graph is not None else ():
                    if (touched := self.attempt(rule, node, op, scope)) is not None:
                        pending += reversed(touched)
                        break

    def attempt(self, rule: Rule, node: ir.Node, op: Builder, scope: Scope) -> list[ir.Node] | None:
        """Try one rule at one node. If it applies, return the nodes that deserve another look."""
        if rule.once and node in self._lineage and rule.name in self._lineage[node].rules:
            return None
        # A miss is looked into only while there may be nothing else to report.
        if rule.follows and self.counts and not _follows(node, rule.follows):
            return None
        opset = op.opsets.get("")
        if (pairs := self._propose(rule, node, op)) is None:
            op.discard()
            return None
        if opset is not None and op.opset > opset:
            self._convert(rule, op)
        if (anchor := self._place(rule, node, pairs, op)) is None:
            op.discard()
            return None
        self._check_limit()
        self.counts[rule.name] += 1
        first = next(iter(pairs)).name if pairs else None
        self.applications.append(Application(rule.name, node.name, node.op_type, first))
        for domain, version in op.opsets.items():
            if domain not in scope.opset_imports and any(n.domain == domain for n in op.nodes):
                scope.opset_imports[domain] = self.model.opset_imports.setdefault(domain, version)
        return self._commit(rule, node, anchor, pairs, op)

    def _propose(self, rule: Rule, node: ir.Node, op: Builder) -> dict[ir.Value, ir.Value] | None:
        try:
            result = call_rule(rule.rewrite, node, op, node.inputs)
            if result is None:
                return None
            if not isinstance(result, Declined):
                pairs = pair_results(node.outputs, result)
                _check_replacement(pairs, op)
                return pairs if _changes_something(node, pairs, op) else None
        except NotConstant as error:
            result = Declined(f"{str(error) or 'an operand'} is not known before run time")
        except Exception as error:
            raise ShardwrightError(
                f"the rule {rule.name} failed at the {node.op_type} node {node.name!r}: "
                + describe_error(error)
            ) from error
        self._miss(rule, node, result)
        return None

    def _miss(self, rule: Rule, node: ir.Node, declined: Declined) -> None:
        best = self.misses.get(rule.name)
        if best is None or declined.nearness > best.declined.nearness:
            self.misses[rule.name] = Miss(node.name or node.op_type, declined)

    def _place(
        self, rule: Rule, node: ir.Node, pairs: Mapping[ir.Value, ir.Value], op: Builder
    ) -> ir.Node | None:
        """The node before which the replacement goes; None if no place is right."""
        if all(old.producer() is node for old in pairs):
            return node
        anchor = self._order.make_room(node, pairs, op.nodes)
        if anchor is None:
            self._miss(rule, node, Declined("the replacement depends on a value that it replaces"))
        return anchor

    def _convert(self, rule: Rule, op: Builder) -> None:
        # A function may be at an earlier opset than its model.
        target, raise_opset = max(op.opset, self.model.opset_imports.get("", 0)), self._raise_opset
        op.discard()
        if raise_opset is None:
            raise ShardwrightError(f"{rule.name} needs opset {target}. Convert the model first.")
        self._check_limit()
        try:
            raise_opset(self.model, target)
        except ShardwrightError as error:
            raise ShardwrightError(f"{rule.name} needs opset {target}, but {error}") from error
        self.applications.append(Application(f"raising the opset to {target} for {rule.name}"))
        infer_everywhere(self.model)
        lineage = self._lineage
        self._forget()
        self._lineage = lineage
        raise _OpsetRaised

    def _commit(
        self,
        rule: Rule,
        node: ir.Node,
        anchor: ir.Node,
        pairs: Mapping[ir.Value, ir.Value],
        op: Builder,
    ) -> list[ir.Node]:
        # A rule may look at a node's readers, so those that feed this one are tried again.
        feeding = [value.producer() for value in node.inputs if value is not None]
        for old, new in pairs.items():
            if new.dtype != old.dtype or (new.shape is not old.shape and new.shape != old.shape):
                self.retyped = True
        editing.redirect(pairs.items(), op, like=node, before=anchor)
        made = op.take()
        self._order.record(made, anchor)
        results = [value for new in made for value in new.outputs]
        _type_like_operands(made)
        removed = editing.remove_if_unused([*pairs, *results])
        if not node.outputs:
            removed += [node, *editing.remove_with_operands(node)]
        for old in pairs:  # A node that keeps other results in use stays, under other names.
            if old.graph is not None:
                old.name = op.names.fresh(f"{old.name}_unused")
        if node.graph is not None and node.name:
            node.name = op.names.fresh(node.name)
        made = list(nested_nodes(made))
        self._descend(rule, node, made, removed)
        return [*(n for n in feeding if n is not None and n.graph is not None), *made]

    def _descend(
        self, rule: Rule, node: ir.Node, made: list[ir.Node], removed: list[ir.Node]
    ) -> None:
        """Record where new nodes come from. Using up an older node is progress, not a loop."""
        parent = self._lineage.get(node)
        if parent is None:
            lineage = _first_lineage(rule.name)
        else:
            fresh = set(made)
            older = (self._lineage.get(n) for n in removed if n not in fresh)
            depth = 1 + min((old.depth if old else 0 for old in older), default=parent.depth)
            lineage = _Lineage(depth, parent.rules | {rule.name})
            if depth > _DEEPEST:
                recent = {made.rule for made in self.applications[-_DEEPEST // 2 :]}
                looping = ", ".join(sorted(recent & lineage.rules | {rule.name}))
                raise ShardwrightError(
                    f"these rules loop, undoing or repeating each other forever at the node "
                    f"{node.name!r}: {looping}. Return None where the change is already made, or "
                    "define the rule with once=True."
                )
        for old in removed:
            self._lineage.pop(old, None)
        if node.graph is not None:
            self._lineage[node] = lineage
        self._lineage.update(dict.fromkeys(made, lineage))

    def _check_limit(self) -> None:
        if self._limit is not None and len(self.applications) >= self._limit:
            raise LimitReached


class _Index(dict[ir.OperatorIdentifier, list[Rule]]):
    """The rules for each domain and op type."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = list(rules)

    def __missing__(self, key: ir.OperatorIdentifier) -> list[Rule]:
        domain, op_type, _ = key
        rooted = (r for r in self._rules if op_type in r.op_types or ANY_OP in r.op_types)
        return self.setdefault(key, [rule for rule in rooted if rule.domain == domain])


def _follows(node: ir.Node, op_types: frozenset[str]) -> bool:
    makers = map(ir.Value.producer, filter(None, node.inputs))
    return op_types.issubset([maker.op_type for maker in makers if maker])


def _type_like_operands(nodes: Iterable[ir.Node]) -> None:
    """A StableHLO result that was not given a type has that of an elementwise op."""
    for node in nodes:
        if node.domain in DECLARED_DOMAINS and node.inputs and (first := node.inputs[0]):
            for value in node.outputs:
                if value.type is None:
                    value.type, value.shape = first.type, first.shape


def _read_by(nodes: Iterable[ir.Node]) -> Iterator[ir.Value | None]:
    for node in nodes:
        yield from node.inputs
        for body in bodies(node):
            yield from _read_by(body)


def _check_replacement(pairs: Mapping[ir.Value, ir.Value], op: Builder) -> None:
    for old in pairs:
        if old.producer() is None:
            raise ShardwrightError(f"it replaces {old.name!r}, which is no node's result.")
    for value in _read_by(op.nodes):
        if value is not None and value in pairs:
            raise ShardwrightError(
                f"the replacement reads {value.name!r}, which it replaces. To build on a node's "
                "result, use op.copy(node) in a rule with once=True."
            )


def _changes_something(node: ir.Node, pairs: Mapping[ir.Value, ir.Value], op: Builder) -> bool:
    if not pairs:
        return not node.outputs
    if node.op_type == "Identity" and not op.nodes:
        ((old, new), *others) = pairs.items()
        if not others and new is node.inputs[0] and editing.is_pinned(old, new):
            return False  # It would be replaced by another Identity.
    return any(map(editing.is_used, pairs)) or not any(map(editing.is_used, node.outputs))


def describe_error(error: BaseException) -> str:
    """An exception from a user's code as one line, with the place in that code."""
    text = str(error) if isinstance(error, ShardwrightError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    ours = (f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE))
    frame = next((f for f in ours if not f.filename.startswith("<frozen")), None)
    return f"{text} ({frame.filename}, line {frame.lineno})" if frame else text


def apply_rules(
    model: ir.Model, rules: Sequence[Rule], raise_opset: RaiseOpset | None = None
) -> Counter[str]:
    """Rewrite a model, whose shapes are inferred, in place. Count what each rule did."""
    rewriter = Rewriter(model, raise_opset)
    rewriter.apply(rules)
    return rewriter.counts
