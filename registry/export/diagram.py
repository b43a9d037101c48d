"""A spec as a tree of its steps, norms and tensors, in the order in which they run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from specloom.blocks.catalog import BUILT_IN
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
            marks = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield from (marks[index > 0] + line for index, line in enumerate(child.lines()))


def draw(spec: Spec) -> str:
    tree = spec.tree
    names = spec.tree["weights"]["safetensors"]
    outside = names.without("layer", "prefix", "skip", "draft", "draft_layers")
    last = [role for role in outside if role.startswith("head") or role.endswith("_out")]
    first = [role for role in outside if role not in (*last, "final_norm")]
    layer_names: Any = next(iter(alternatives(names.get("layer"))), {})
    layer = Node(f"layers, $num_hidden_layers times{_under(layer_names)}", list(_layer(tree["layer"], layer_names)))
    children = [
        Node(f"norms are {_text(tree['norm'])}"),
        Node(f"embedding {_text(tree.get('embedding', ''))}".strip(), list(_tensors(outside.only(first)))),
        layer,
        *[Node(f"final norm{_from(outside.get('final_norm'))}")] * (tree.get("final_norm", True) is not False),
        Node(f"head {_text(tree.get('head', ''))}".strip(), list(_tensors(outside.only(last)))),
        *(
            Node(f"draft head{_under(own)}", list(_tensors(own.without("prefix"))))
            for own in alternatives(names.get("draft"))
        ),
        *[Node(f"skipped: {_text(names.get('skip'))}")] * ("skip" in names),
    ]
    return "\n".join(Node(", ".join(spec.schema.model_type) + _under(names), children).lines())


def _cases(node: Map) -> Iterator[tuple[str, Any]]:
    for name, case in node["cases"].items():
        yield f"where {node['match']} is {name}", settled(chosen(node, case))
    if len(node["cases"]) == 1 and node["cases"].keys() <= {"true", "false"}:
        yield "otherwise", node.without("match", "cases") or None


def _layer(layer: Map, names: Any) -> Iterator[Node]:
    if "match" in layer:
        yield from (Node(label, list(_layer(case, names))) for label, case in _cases(layer))
    else:
        yield from (Node(name, list(_step(step, names.get(name) or {}))) for name, step in layer.items() if step)


def _step(step: Any, names: Any) -> Iterator[Node]:
    if not isinstance(step, Map):
        yield Node("absent")
        return
    if "match" in step:
        yield from (Node(label, list(_step(case, names))) for label, case in _cases(step))
        return
    names = names if isinstance(names, Map) else Map()
    placement = _text(step.get("norm"))

    def norm(place: str) -> list[Node]:
        present = bool(re.search(rf"\b{place}\b(?!: false)", placement))
        condition = f" ({placement})" * ("$" in placement)
        return [Node(f"norm {place.replace('_', ' the ')}{condition}{_from(names.get(_NORMS[place]))}")] * present

    block = step.get("block", "")
    own = names.get(block) if isinstance(names.get(block), Map) else names.without(*_NORMS.values())
    own = own.only(role for role in own if _belongs(role, block, own is names.get(block)))
    options = [Node(f"{key}: {_text(value)}") for key, value in step.without("block", "norm", "parallel").items()]
    yield from [Node(f"beside the step above: {_text(step.get('parallel'))}")] * ("parallel" in step)
    yield from [Node("reads the same norm as the step above")] * (placement == "shared")
    yield from norm("before")
    yield Node(f"{block}{_under(own)}", [*options, *_tensors(own.without("prefix"))])
    yield from norm("after")
    yield from norm("joint")
    yield Node("add to the residual stream")
    yield from norm("after_sum")


def _belongs(role: str, block: str, scoped: bool) -> bool:
    """One step's names may serve an MLP in some layers and experts in others."""
    if scoped or role == "prefix":
        return True
    if block in ("mlp", "gated_mlp", "moe"):
        return (role in _MLP_ROLES) == (block != "moe") and role not in BUILT_IN and (block, role) != ("mlp", "gate")
    return role not in BUILT_IN


def _tensors(group: Any) -> Iterator[Node]:
    for role, node in group.items():
        for choice in alternatives(node) if any(_is_group(item) for item in alternatives(node)) else [node]:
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
    return {True: "true", False: "false", None: "none"}[node] if isinstance(node, bool | None) else str(node)
