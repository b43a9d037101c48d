"""A spec as a tree of its sublayers, norms and tensors, in the order in which they run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from specloom.blocks.catalog import BUILT_IN
from specloom.blocks.stack.residual import RESIDUAL
from specloom.registry.config.scope import chosen
from specloom.registry.language.tree import Map, settled
from specloom.registry.spec import Spec
from specloom.weights.mapping.names import alternatives

_NORMS = {"before": "norm", "after": "post_norm", "joint": "joint_norm", "after_sum": "sum_norm"}
_MLP_ROLES = {"gate", "up", "down", "gate+up", "out_norm"}


@dataclass
class Node:
    text: str
    children: list["Node"] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield self.text
        for child in self.children:
            branch, indent = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            first, *rest = child.lines()
            yield branch + first
            yield from (indent + line for line in rest)


def draw(spec: Spec) -> str:
    tree = spec.tree
    names = spec.tree["weights"]["safetensors"]
    outside = names.without("layer", "prefix", "skip", "draft", "draft_layers", RESIDUAL)
    last = [role for role in outside if role.startswith("head") or role.endswith("_out")]
    first = [role for role in outside if role not in (*last, "final_norm")]
    layer_names: Any = next(iter(alternatives(names.get("layer"))), {})
    layer = Node(f"layers, $num_hidden_layers times{_under(layer_names)}", list(_layer(tree["layer"], layer_names)))
    children = [
        Node(f"norms are {_text(tree['norm'])}"),
        Node(f"embedding {_text(tree.get('embedding', ''))}".strip(), list(_tensors(outside.only(first)))),
        layer,
    ]
    if tree.get(RESIDUAL):
        children.insert(1, Node(f"the residual rule is {_text(tree[RESIDUAL])}"))
        layer.children[:0] = _tensors(layer_names.only([RESIDUAL]) if layer_names else {})
        children.append(Node("merge the streams", list(_tensors(names.only([RESIDUAL])))))
    if tree.get("final_norm", True) is not False:
        children.append(Node(f"final norm{_from(outside.get('final_norm'))}"))
    children.append(Node(f"head {_text(tree.get('head', ''))}".strip(), list(_tensors(outside.only(last)))))
    for group in alternatives(names.get("draft")):
        children.append(Node(f"draft head{_under(group)}", list(_tensors(group.without("prefix")))))
    if "skip" in names:
        children.append(Node(f"skipped: {_text(names.get('skip'))}"))
    return "\n".join(Node(", ".join(spec.schema.model_type) + _under(names), children).lines())


def _cases(node: Map) -> Iterator[tuple[str, Any]]:
    for name, case in node["cases"].items():
        yield f"where {node['match']} is {name}", settled(chosen(node, case))
    if len(node["cases"]) == 1 and node["cases"].keys() <= {"true", "false"}:
        yield "otherwise", node.without("match", "cases") or None


def _layer(layer: Map, names: Any) -> Iterator[Node]:
    if "match" in layer:
        for label, case in _cases(layer):
            yield Node(label, list(_layer(case, names)))
        return
    for name, sublayer in layer.items():
        if sublayer:
            yield Node(name, list(_sublayer(sublayer, names.get(name) or {})))


def _sublayer(sublayer: Any, names: Any) -> Iterator[Node]:
    if not isinstance(sublayer, Map):
        yield Node("absent")
        return
    if "match" in sublayer:
        for label, case in _cases(sublayer):
            yield Node(label, list(_sublayer(case, names)))
        return
    names = names if isinstance(names, Map) else Map()
    placement = _text(sublayer.get("norm"))

    def norm(place: str) -> Iterator[Node]:
        if re.search(rf"\b{place}\b(?!: false)", placement):
            condition = f" ({placement})" if "$" in placement else ""
            yield Node(f"norm {place.replace('_', ' the ')}{condition}{_from(names.get(_NORMS[place]))}")

    block = sublayer.get("block", "")
    if isinstance(names.get(block), Map):
        own = names[block]
    else:
        own = names.without(*_NORMS.values(), RESIDUAL)
        own = own.only(role for role in own if _belongs(role, block))
    options = [Node(f"{key}: {_text(value)}") for key, value in sublayer.without("block", "norm", "parallel").items()]
    if "parallel" in sublayer:
        yield Node(f"beside the step above: {_text(sublayer['parallel'])}")
    if placement == "shared":
        yield Node("reads the same norm as the step above")
    yield from _tensors(names.only([RESIDUAL]))
    yield from norm("before")
    yield Node(f"{block}{_under(own)}", [*options, *_tensors(own.without("prefix"))])
    yield from norm("after")
    yield from norm("joint")
    yield Node("write to the residual streams" if RESIDUAL in names else "add to the residual stream")
    yield from norm("after_sum")


def _belongs(role: str, block: str) -> bool:
    """Whether the block has this role. One sublayer's names may serve an MLP in some layers and experts in others."""
    if role == "prefix":
        return True
    if block == "moe":
        return role not in _MLP_ROLES and role not in BUILT_IN
    if block in ("mlp", "gated_mlp"):
        return role in _MLP_ROLES and (block, role) != ("mlp", "gate")
    return role not in BUILT_IN


def _tensors(group: Any) -> Iterator[Node]:
    for role, node in group.items():
        has_groups = any(map(_is_group, alternatives(node)))
        choices = alternatives(node) if has_groups else [node]
        for choice in choices:
            if _is_group(choice):
                yield Node(role + _under(choice), list(_tensors(choice.without("prefix"))))
            else:
                yield Node(role + _from(choice))


def _is_group(node: Any) -> bool:
    return isinstance(node, Map) and not node.keys() & {"name", "match"}


def _from(node: Any) -> str:
    return "" if node is None else " ← " + " or ".join(map(_text, alternatives(node)))


def _under(group: Any) -> str:
    prefixes = [_text(prefix) for prefix in alternatives(group.get("prefix")) if prefix]
    return f"  [under {' or '.join(prefixes)}]" if prefixes else ""


def _text(node: Any) -> str:
    if isinstance(node, dict):
        return "{" + ", ".join(f"{key}: {_text(value)}" for key, value in node.items()) + "}"
    if isinstance(node, list):
        return ", ".join(map(_text, node))
    if node is None:
        return "none"
    return str(node).lower() if isinstance(node, bool) else str(node)
