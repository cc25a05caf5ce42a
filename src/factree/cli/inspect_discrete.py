"""What `factree inspect` says about a discrete model."""

import math
from pathlib import Path
from typing import Any

import factree
from factree.io.discrete.formats import format_of


def describe(path: Path) -> tuple[dict[str, Any], str]:
    """A report for JSON, and the same as text."""
    model = factree.discrete.read(path)
    sizes = [len(model.states(name)) for name in model.variables]
    is_net = isinstance(model, factree.discrete.BayesNet)
    report: dict[str, Any] = {
        "file": str(path),
        "format": format_of(path),
        "kind": "Bayes net" if is_net else "factor graph",
        "variables": len(sizes),
        "factors": model.factor_count,
        "most_states": max(sizes),
        "log10_assignments": sum(map(math.log10, sizes)),
        "notes": model.notes,
    }
    lines = [
        f"{path}: a discrete {report['kind']} ({report['format']})",
        f"variables   {len(sizes):,}, with up to {max(sizes):,} states",
        f"factors     {model.factor_count:,}",
        f"assignments 10^{report['log10_assignments']:.1f}",
    ]
    if isinstance(model, factree.discrete.BayesNet):
        report["arcs"] = sum(len(model.parents(name)) for name in model.variables)
        count = model.parameter_count  # astronomical, with a wide noisy-MAX
        report["parameters"] = count if count < 2**53 else None
        shown = f"{count:,}" if count < 2**53 else f"10^{math.log10(count):.1f}, as whole tables"
        lines += f"arcs        {report['arcs']:,}", f"parameters  {shown}"
    report["exact_bytes"] = needed = model.memory_needed()
    cost = "out of reach; use --method loopy" if needed is None else f"{needed:,} bytes"
    lines.append(f"exact       {cost}, with no evidence")
    return report, "\n".join(lines + model.notes)
