"""Writes a program as a CUDA kernel that handles one row in each thread.

The kernel is `run(table, count)`. For each port the table holds its address, its row and column
strides in doubles, and the address of its int32 index. An output that is indexed is added to,
since many rows may reach the same place. Threads past the end repeat the last row and write
nothing, so that every warp is whole.
"""

import math
import struct

from factree.autodiff import trigonometry
from factree.autodiff.expr import CONDITIONS, Expr, Term, rewrite, walk
from factree.autodiff.program import Program

_FORMATS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}",
    "and": "{} && {}", "or": "{} || {}", "not": "!{}", "where": "{} ? {} : {}", "abs": "fabs({})",
    "load_float64": "*(const double*)(long long){}", "load_float32": "*(const float*)(long long){}",
    "load_uint8": "*(const unsigned char*)(long long){}",
    "load_uint16": "*(const unsigned short*)(long long){}",
}  # fmt: skip

_PRELUDE = """\
struct Port { double* numbers; long long row_stride, column_stride; const int* index; };
const unsigned WARP = 0xffffffff;

__device__ inline bool warp_shares(int row) {
  return __all_sync(WARP, row == __shfl_sync(WARP, row, 0));
}

// A warp whose threads all add to one place sums first, or they would queue there.
__device__ inline void add(double* place, double value, bool is_live, bool is_shared) {
  if (is_shared) {
    value = is_live ? value : 0.0;
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(WARP, value, step);
    is_live = threadIdx.x % 32 == 0;
  }
  if (is_live) atomicAdd(place, value);
}

extern "C" __global__ void run(const Port* __restrict__ ports, long long count) {
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  const bool is_live = thread < count;
  const int row = is_live ? thread : count - 1;
"""


def _operand(term: Term) -> str:
    if isinstance(term, Expr):
        return f"v{term.index}"
    if math.isfinite(term):
        return f"({float(term)!r})"
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', term))[0]}LL)"


def _place(port: int, column: int) -> str:
    return f"start{port}[{column} * stride{port}]"


def _definition(node: Expr) -> str:
    operands = [_operand(operand) for operand in node.operands]
    table = ""
    if node.op == "input":
        value = _place(*node.place)
    elif node.op == "entry":
        index, *entries = operands
        table = f"static const double t{node.index}[] = {{{', '.join(entries)}}}; "
        value = f"t{node.index}[(int)fmin(fmax({index}, 0.0), {len(entries) - 1}.0)]"
    elif node.op in _FORMATS:
        value = _FORMATS[node.op].format(*operands)
    else:  # CUDA's library has it under the same name
        value = f"{node.op}({', '.join(operands)})"
    return f"{table}const {'bool' if node.op in CONDITIONS else 'double'} v{node.index} = {value};"


def _opening(program: Program, port: int) -> list[str]:
    row = f"ports[{port}].index[row]" if port in program.indexed else "row"
    lines = [
        f"const int row{port} = {row};",
        f"double* start{port} = ports[{port}].numbers + row{port} * ports[{port}].row_stride;",
        f"const long long stride{port} = ports[{port}].column_stride;",
    ]
    if port in program.indexed and port >= program.input_count:
        lines.append(f"const bool is_shared{port} = warp_shares(row{port});")
    return lines


def _store(program: Program, port: int, column: int, term: Term) -> str:
    if port in program.indexed:
        return f"add(&{_place(port, column)}, {_operand(term)}, is_live, is_shared{port});"
    return f"if (is_live) {_place(port, column)} = {_operand(term)};"


def kernel_text(program: Program) -> str:
    """A row's inputs are all read before it writes, so an output may replace an input."""
    terms = rewrite([term for output in program.outputs for term in output], trigonometry.expand)
    outputs = list(enumerate(program.outputs, program.input_count))
    places = [(port, column) for port, output in outputs for column in range(len(output))]
    inputs = [node for node in walk(terms) if node.op == "input"]
    ports = {node.place[0] for node in inputs} | {port for port, _ in places}
    lines = [line for port in sorted(ports) for line in _opening(program, port)]
    seen: set[int] = set()
    lines += map(_definition, walk(inputs, seen))
    for (port, column), term in zip(places, terms, strict=True):
        lines += map(_definition, walk([term], seen))
        lines.append(_store(program, port, column, term))
    return _PRELUDE + "".join(f"  {line}\n" for line in lines) + "}\n"
