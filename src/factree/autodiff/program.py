"""A program maps rows of input arrays to rows of output arrays by traced expressions."""

from dataclasses import dataclass
from functools import cached_property

from factree.autodiff.expr import Expr, Tape, Term, walk


@dataclass(frozen=True, eq=False)
class Program:
    """Ports number the arrays: inputs first, then one for each list in `outputs`.

    A port in `indexed` is reached through an index array: row i of the job uses its row index[i].
    A `sequential` program finishes each row before it reads the next, so that a row may use the
    results of earlier ones. One that runs `in_place` may be given its first input as its output.
    """

    input_count: int
    outputs: list[list[Term]]
    indexed: frozenset[int] = frozenset()
    sequential: bool = False
    in_place: bool = False

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(walk(term for output in self.outputs for term in output))

    def listing(self) -> str:
        """Text that determines the compiled code, whatever Python code was traced to make it."""
        places = {node.index: f"%{place}" for place, node in enumerate(self.nodes)}

        def names(terms: "list[Term] | tuple[Term, ...]") -> str:
            return " ".join(places[t.index] if isinstance(t, Expr) else repr(t) for t in terms)

        lines = [f"{self.input_count} {sorted(self.indexed)} {self.sequential}"]
        if self.in_place:  # other listings are in saved files, and stay as they are
            lines[0] += " in place"
        lines += [f"{node.op} {names(node.operands)}" for node in self.nodes]
        lines += [names(output) for output in self.outputs]
        return "\n".join(lines)


def first_output(listing: str, tape: Tape) -> list[Term]:
    """The inverse of `Program.listing`, for a program with one output."""
    nodes: list[Expr] = []

    def terms(words: list[str]) -> list[Term]:
        return [nodes[int(word[1:])] if word[0] == "%" else float(word) for word in words]

    *operations, output = map(str.split, listing.splitlines()[1:])
    for op, *operands in operations:
        nodes.append(tape.node(op, tuple(terms(operands))))
    return terms(output)
