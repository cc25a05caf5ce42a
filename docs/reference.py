"""Writes reference/api.md from signatures and docstrings. `python dev.py reference` runs it."""

import functools
import inspect
from pathlib import Path

import griffe

import factree as ft

DOCS = Path(__file__).parent
PAGE = DOCS / "reference" / "api.md"
SOURCE = DOCS.parent / "src"

# By the module of a name's definition. The first match wins.
SECTIONS = {
    "Graphs and solving": (
        "api",
        "core",
        "batch",
        "nonlinear",
        "initialize",
        "marginals",
        "robust",
        "certificate",
    ),
    "Built-in factors": ("factors",),
    "Geometry": ("geometry", "autodiff"),
    "Inertial sensors": ("imu",),
    "Sensor fusion": ("fusion",),
    "The smoother": ("incremental",),
    "Linear graphs and marginalisation": ("inspection", "gaussian", "symbolic"),
    "Discrete models": ("discrete", "io.discrete"),
    "Dense maps and trajectory errors": ("mapping",),
    "Pictures": ("plot",),
    "Files and simulation": ("io", "simulate"),
    "Errors": ("errors",),
}

# Members that only the library's own modules use, by class; those under "" in any class.
INTERNAL = {
    "": "check engine from_components from_plain from_rows normalized of problem rows shift",
    "Camera": "distort",
    "FactorKind": "guesses is_odometry parameters relative_pose residual_for kernels untraced",
    "Factors": "broadcast_to columns families form origin singles",
    "Graph": "analysis group_of groups source table_for tables",
    "Grid": "checksum components description settings",
    "Handle": "group",
    "Keys": "label labels",
    "LinearGraph": "runs",
    "LiveHandle": "lineage serials",
    "Noise": "from_triangle is_diagonal numbers root",
    "SO3": "log_and_cotangent nearest",
    "Smoother": "changes has_estimate rejection",
    "Solution": "analysis applied_to as_part flags guess rejected_batches threads values "
    "is_converged_by_variable with_verdict",
    "VariableIndex": "columns components members places places_of to_body vector_of",
    "Variables": "space",
    "Vec": "has_world_axes",
}
# Users make these, and their subclasses, by calling them. Other classes come from functions.
CALLED = "Camera FactorGraph Fusion Graph Grid Imu Loss Ordering Smoother Spline Variables Vec"


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    own = inspect.signature(function).parameters.values()
    own = [p.replace(annotation=p.empty) for p in own if p.name != "self"]
    if isinstance(function, ft.FactorKind):
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        own += keyword("noise"), keyword("loss", default=None)
    return str(inspect.Signature(own))


def words(item):
    return item.docstring.value if item.docstring else ""


def member_lines(kind, item, bases):
    """What it shares with a public base is under that base."""
    hidden = f"{INTERNAL['']} {INTERNAL.get(item.name, '')}".split()
    bare = []
    for name, member in item.all_members.items():
        is_shared = any(name in base.all_members for base in bases)
        if name in hidden or (is_shared and (member.inherited or not words(member))):
            continue
        if name == "__getitem__":
            call = f"[{signature(kind.__getitem__)[1:-1]}]"
        elif name.startswith("_"):
            continue
        else:
            call = name + signature(getattr(kind, name)) if member.is_function else name
        if words(member):
            yield f"- `{call}`: {' '.join(words(member).split())}"
        else:
            bare.append(f"`{call}`")
    yield from [f"- {', '.join(bare)}"] * bool(bare)


def entry(name, value, item, public):
    if not item.is_class:
        return (
            f"### `{name}`",
            f"`{name}{signature(value)}`" if callable(value) else "",
            words(item),
        )
    bases = [base for base in item.mro() if base.path in public]
    is_called = any(own.name in CALLED.split() for own in (item, *bases))
    return (
        f"### `{name}`",
        f"`{name}{signature(value)}`" if is_called or name == "ft.discrete.BayesNet" else "",
        (f"A kind of `{public[bases[0].path]}`. " if bases else "") + words(item),
        "\n".join(member_lines(value, item, bases)),
    )


def text():
    package = griffe.load("factree", search_paths=[SOURCE])
    items = {}
    for prefix, module in (("", ft), ("discrete.", ft.discrete), ("plot.", ft.plot)):
        for name in sorted({*module.__all__, "range", "map"} & set(dir(module)), key=str.lower):
            item = package[prefix + name]
            if not item.is_module:
                target = item.final_target if item.is_alias else item
                items[f"ft.{prefix}{name}"] = getattr(module, name), target
    public = {item.path: name for name, (_, item) in items.items()}
    folders = {folder: title for title, own in SECTIONS.items() for folder in own}
    sections = {title: [] for title in SECTIONS}
    for name, (value, item) in items.items():
        sections[folders[item.path.split(".")[1]]] += entry(name, value, item, public)
    links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections)
    parts = [
        "# API reference",
        "Every public name, after `import factree as ft`. Made by `python dev.py reference`.",
        " · ".join(links),
    ]
    for title, entries in sections.items():
        parts += f"## {title}", *entries
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
