"""A function's nodes, grouped by the layer calls that made them and put in reading order."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from twinrun.shared.port.graph import Function, Node


@dataclass
class Call:
    """The nodes and inner calls of one call of a layer that gets a class."""

    layer: int
    number: int
    items: list["Node | Call"] = field(default_factory=list)

    @property
    def outputs(self) -> list[int]:
        return [value for item in self.items for value in item.outputs]

    @property
    def needs(self) -> list[int]:
        made = set(self.outputs)
        return list(dict.fromkeys(v for item in self.items for v in item.needs if v not in made))


def nested(function: Function, inline: Container[int]) -> list[Node | Call]:
    """The nodes within the calls that made them, but for calls of the `inline` layers."""
    top = Call(0, 0)
    for node in (each for each in function.nodes if each.operation != "read"):
        inside = top
        for layer, number in (each for each in node.scope if each[0] not in inline):
            last = inside.items[-1] if inside.items else None
            if not (isinstance(last, Call) and last.number == number):
                inside.items.append(last := Call(layer, number))
            inside = last
        inside.items.append(node)
    return top.items


def branch_by_branch(items: Sequence[Node | Call], ends: list[int]) -> Iterator[Node | Call]:
    """Keras runs a graph level by level. People write one branch to its end, then the next."""
    makers = {value: at for at, item in enumerate(items) for value in item.outputs}
    done = set()
    waiting = [(makers[value], False) for value in reversed(ends) if value in makers]
    while waiting:
        at, is_ready = waiting.pop()
        if at in done:
            continue
        if is_ready:
            done.add(at)
            yield items[at]
        else:
            before = [(makers[v], False) for v in reversed(items[at].needs) if v in makers]
            waiting += [(at, True), *before]
