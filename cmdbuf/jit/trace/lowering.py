"""The expression by which a replay comes by a value."""

from typing import Any, Protocol

from cmdbuf.jit.trace.values import MAKERS, Built, Constant, Spread, Value, Variable, concrete


class Names(Protocol):
    def name_of(self, thing: Any) -> str: ...
    def use(self, variable: Variable) -> str: ...


def spelled(value: Value, names: Names) -> str:
    if isinstance(value, Constant):
        return names.name_of(value.now)
    if isinstance(value, Variable):
        return names.use(value)
    if isinstance(value, Spread):
        return f"*{spelled(value.events, names)}"
    assert isinstance(value, Built)
    if value.escaped:
        return value.escaped.name
    if value.kind is dict:
        return _spelled_dict(value.parts, names)
    items = "".join(f"{spelled(each, names)}, " for each in value.parts)
    if value.kind in MAKERS:
        return f"{names.name_of(MAKERS[value.kind])}({items})"
    shapes = {list: "[{}]", tuple: "({})", slice: "slice({})"}
    named_tuple = f"tuple.__new__({names.name_of(value.kind)}, ({{}}))"
    return shapes.get(value.kind, named_tuple).format(items)


def _spelled_dict(parts: dict[Any, Value], names: Names) -> str:
    """To copy the constant items is quicker than to insert them. Most of an array's are."""
    rest = {key: each for key, each in parts.items() if not isinstance(each, Constant)}
    pairs = [f"{names.name_of(key)}: {spelled(each, names)}" for key, each in rest.items()]
    if len(rest) < len(parts):
        constant = {key: None if key in rest else concrete(each) for key, each in parts.items()}
        pairs.insert(0, f"**{names.name_of(constant)}")
    return f"{{{', '.join(pairs)}}}"
