"""Writes a program as LLVM text that handles several rows at once, one in each vector lane.

The function is `void name(i64* table, i64 begin, i64 end)`. The table holds the address of an
optional int32 list of rows, then for each port its address, its row stride in doubles and the
address of its int32 index. Rows are read whole and transposed in registers, which beats gather
instructions. Lanes past the end repeat the last row, so that nothing needs a mask.
"""

import struct
from typing import Any

import numpy as np

from factree.autodiff import trigonometry
from factree.autodiff.exponential import exponential
from factree.autodiff.expr import CONDITIONS, LOADS, Expr, Term, rewrite, walk
from factree.autodiff.program import Program
from factree.runtime import host

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq"}
_INTRINSICS = {
    "sqrt": "sqrt", "abs": "fabs", "rint": "rint", "floor": "floor",
    "fma": "fma", "copysign": "copysign",
}  # fmt: skip


def _expand(node: Expr, operands: list[Term]) -> Term:
    return exponential(operands[0]) if node.op == "exp" else trigonometry.expand(node, operands)


def _double(number: Term) -> str:
    return f"double 0x{struct.pack('>d', number).hex()}"


class _Writer:
    def __init__(self, program: Program, lanes: int) -> None:
        self.program = program
        self.lanes = lanes
        self.doubles = f"<{lanes} x double>"
        self.flags = f"<{lanes} x i1>"
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.values: dict[int, str] = {}
        self.rows: list[str] = []
        self.row_pointers: dict[int, list[str]] = {}
        self.columns: dict[tuple[int, int], list[str]] = {}
        self.widths: dict[int, int] = {}
        self.tables: dict[tuple[Term, ...], str] = {}

    def put(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def table_entry(self, entry: int, kind: str) -> str:
        return self.put(
            f"load {kind}, ptr {self.put(f'getelementptr i64, ptr %table, i64 {entry}')}"
        )

    def look_up(self, index: str, row: str) -> str:
        entry = self.put(f"load i32, ptr {self.put(f'getelementptr i32, ptr {index}, i64 {row}')}")
        return self.put(f"zext i32 {entry} to i64")

    def choose_rows(self) -> None:
        positions = [
            self.put(f"call i64 @llvm.smin.i64(i64 {self.put(f'add i64 %at, {lane}')}, i64 %last)")
            for lane in range(self.lanes)
        ]
        self.lines += ["br i1 %listed, label %list, label %chosen", "list:"]
        listed = [self.look_up("%rows", position) for position in positions]
        self.lines += ["br label %chosen", "chosen:"]
        self.rows = [
            self.put(f"phi i64 [{position}, %loop], [{row}, %list]")
            for position, row in zip(positions, listed, strict=True)
        ]

    def places(self, port: int, column: int) -> list[str]:
        """The address of a column of a port, for each lane."""
        if port not in self.row_pointers:
            base = self.table_entry(1 + 3 * port, "ptr")
            stride = self.table_entry(2 + 3 * port, "i64")
            rows = self.rows
            if port in self.program.indexed:
                index = self.table_entry(3 + 3 * port, "ptr")
                rows = [self.look_up(index, row) for row in rows]
            offsets = [self.put(f"mul i64 {row}, {stride}") for row in rows]
            self.row_pointers[port] = [
                self.put(f"getelementptr double, ptr {base}, i64 {offset}") for offset in offsets
            ]
        return [
            self.put(f"getelementptr double, ptr {row}, i64 {column}")
            for row in self.row_pointers[port]
        ]

    def shuffle(self, first: str, second: str, width: int, picks: list[int | None]) -> str:
        mask = ", ".join("i32 poison" if pick is None else f"i32 {pick}" for pick in picks)
        kind = f"<{width} x double>"
        return self.put(
            f"shufflevector {kind} {first}, {kind} {second}, <{len(picks)} x i32> <{mask}>"
        )

    def transpose(self, vectors: list[str]) -> list[str]:
        lanes = self.lanes
        vectors = vectors + ["poison"] * (self.lanes - len(vectors))
        step = lanes // 2
        while step:  # swap the off-diagonal blocks of size `step`
            low: list[int | None] = [k + lanes - step if k & step else k for k in range(lanes)]
            high: list[int | None] = [k + lanes if k & step else k + step for k in range(lanes)]
            for row in (row for row in range(lanes) if not row & step):
                pair = vectors[row], vectors[row + step]
                vectors[row] = self.shuffle(*pair, lanes, low)
                vectors[row + step] = self.shuffle(*pair, lanes, high)
            step //= 2
        return vectors

    def read(self, port: int, column: int) -> str:
        first = column - column % self.lanes
        if (port, first) not in self.columns:
            width = min(self.lanes, self.widths[port] - first)
            widen = [k if k < width else None for k in range(self.lanes)]
            rows = [
                self.put(f"load <{width} x double>, ptr {place}, align 8")
                for place in self.places(port, first)
            ]
            self.columns[port, first] = self.transpose(
                [self.shuffle(row, "poison", width, widen) for row in rows]
            )
        return self.columns[port, first][column - first]

    def write(self, port: int, first: int, terms: list[Term]) -> None:
        rows = self.transpose([self.operand(term) for term in terms])
        for row, place in zip(rows, self.places(port, first), strict=True):
            part = self.shuffle(row, "poison", self.lanes, list(range(len(terms))))
            self.lines.append(f"store <{len(terms)} x double> {part}, ptr {place}, align 8")

    def operand(self, term: Term, *, flag: bool = False) -> str:
        if isinstance(term, Expr):
            return self.values[term.index]
        element = f"i1 {int(term)}" if flag else _double(term)
        return f"<{', '.join([element] * self.lanes)}>"

    def call(self, kind: str, function: str, args: list[str]) -> str:
        self.declarations.add(f"declare {kind} @{function}({', '.join([kind] * len(args))})")
        return self.put(f"call {kind} @{function}({', '.join(f'{kind} {arg}' for arg in args)})")

    def call_in_each_lane(self, function: str, args: list[str]) -> str:
        result = "poison"
        for lane in range(self.lanes):
            scalars = [self.put(f"extractelement {self.doubles} {a}, i32 {lane}") for a in args]
            value = self.call("double", function, scalars)
            result = self.put(f"insertelement {self.doubles} {result}, double {value}, i32 {lane}")
        return result

    def two_to(self, integer: str) -> str:
        """Adding 2^52 leaves the biased exponent in the lowest bits, to be shifted into place."""
        words = f"<{self.lanes} x i64>"
        biased = self.put(f"fadd {self.doubles} {integer}, {self.operand(2.0**52 + 1023)}")
        bits = self.put(f"bitcast {self.doubles} {biased} to {words}")
        shifted = self.put(f"shl {words} {bits}, <{', '.join(['i64 52'] * self.lanes)}>")
        return self.put(f"bitcast {words} {shifted} to {self.doubles}")

    def integers(self, doubles: str) -> list[str]:
        """For each lane. Adding 2^52 leaves a whole number in the lowest bits."""
        words = f"<{self.lanes} x i64>"
        biased = self.put(f"fadd {self.doubles} {doubles}, {self.operand(2.0**52)}")
        bits = self.put(f"bitcast {self.doubles} {biased} to {words}")
        bits = self.put(f"and {words} {bits}, <{', '.join([f'i64 {2**52 - 1}'] * self.lanes)}>")
        return [self.put(f"extractelement {words} {bits}, i32 {k}") for k in range(self.lanes)]

    def entry(self, index: Term, *table: Term) -> str:
        """The index is bounded, since a saved file can supply the constants that it comes from."""
        if table not in self.tables:
            self.tables[table] = name = f"@table{len(self.tables)}"
            numbers = ", ".join(map(_double, table))
            self.declarations.add(f"{name} = private constant [{len(table)} x double] [{numbers}]")
        places = []
        for word in self.integers(self.operand(index)):
            bounded = self.put(f"call i64 @llvm.smin.i64(i64 {word}, i64 {len(table) - 1})")
            places.append(
                self.put(f"getelementptr double, ptr {self.tables[table]}, i64 {bounded}")
            )
        return self.gather(places, np.dtype(np.float64))

    def gather(self, places: list[str], dtype: np.dtype[Any]) -> str:
        kind = {"float64": "double", "float32": "float"}.get(dtype.name, f"i{8 * dtype.itemsize}")
        vector = f"<{self.lanes} x {kind}>"
        loaded = "poison"
        for lane, place in enumerate(places):
            value = self.put(f"load {kind}, ptr {place}")
            loaded = self.put(f"insertelement {vector} {loaded}, {kind} {value}, i32 {lane}")
        if kind == "double":
            return loaded
        widen = "fpext" if kind == "float" else "uitofp"
        return self.put(f"{widen} {vector} {loaded} to {self.doubles}")

    def compute(self, node: Expr) -> str:
        op = node.op
        doubles = self.doubles
        if op == "input":
            return self.read(*node.place)
        if op == "entry":
            return self.entry(*node.operands)
        logical = op in CONDITIONS and op not in _COMPARISONS
        args = [self.operand(operand, flag=logical) for operand in node.operands]
        if op in _ARITHMETIC:
            return self.put(f"{_ARITHMETIC[op]} contract {doubles} {args[0]}, {args[1]}")
        if op in _COMPARISONS:
            return self.put(f"fcmp {_COMPARISONS[op]} {doubles} {args[0]}, {args[1]}")
        if op == "neg":
            return self.put(f"fneg contract {doubles} {args[0]}")
        if op == "not":
            return self.put(f"xor {self.flags} {args[0]}, {self.operand(1.0, flag=True)}")
        if logical:
            return self.put(f"{op} {self.flags} {args[0]}, {args[1]}")
        if op == "where":
            return self.put(
                f"select {self.flags} {args[0]}, {doubles} {args[1]}, {doubles} {args[2]}"
            )
        if op == "two_to":
            return self.two_to(args[0])
        if op in LOADS:
            places = [self.put(f"inttoptr i64 {word} to ptr") for word in self.integers(args[0])]
            return self.gather(places, LOADS[op])
        if op in _INTRINSICS:
            return self.call(doubles, f"llvm.{_INTRINSICS[op]}.v{self.lanes}f64", args)
        return self.call_in_each_lane(op, args)  # the C library has it under the same name

    def body(self) -> None:
        program = self.program
        flat = [term for output in program.outputs for term in output]
        terms = rewrite(flat, _expand)
        for node in program.nodes:
            if node.op == "input":
                port, column = node.place
                self.widths[port] = max(self.widths.get(port, 0), column + 1)
        self.choose_rows()
        seen: set[int] = set()
        start = 0
        for port, output in enumerate(program.outputs, program.input_count):
            for first in range(0, len(output), self.lanes):
                # Computed just before they are stored, so that few values are live at once.
                group = terms[start + first : start + min(first + self.lanes, len(output))]
                for node in walk(group, seen):
                    self.values[node.index] = self.compute(node)
                if program.in_place and first < self.widths.get(0, 0):
                    self.read(0, first)  # before it is overwritten, since later groups may need it
                self.write(port, first, group)
            start += len(output)


def module_text(program: Program, name: str, lanes: int) -> str:
    writer = _Writer(program, lanes)
    writer.body()
    # Windows probes large frames unasked, and would take this value for a function's name.
    probe = "" if "windows" in host.TRIPLE else '"probe-stack"="inline-asm"'
    return "\n".join(
        [
            f"define void @{name}(ptr noalias readonly %table, i64 %begin, i64 %end) #0 {{",
            "entry:",
            "%last = sub i64 %end, 1",
            "%rows = load ptr, ptr %table",
            "%listed = icmp ne ptr %rows, null",
            "%any = icmp slt i64 %begin, %end",
            "br i1 %any, label %loop, label %done",
            "loop:",
            "%at = phi i64 [%begin, %entry], [%next, %chosen]",
            *writer.lines,
            f"%next = add i64 %at, {lanes}",
            "%more = icmp slt i64 %next, %end",
            "br i1 %more, label %loop, label %done",
            "done:",
            "ret void",
            "}",
            "declare i64 @llvm.smin.i64(i64, i64)",
            *sorted(writer.declarations),
            # Tuning for a model adds a second scheduling pass, which gains nothing here.
            f'attributes #0 = {{ nounwind {probe} "tune-cpu"="generic" }}',
        ]
    )
