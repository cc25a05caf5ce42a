"""What the g2o library cannot load of a file that is written for it."""

from collections.abc import Iterable

from factree.core.variables import Ids
from factree.io.g2o import records

ID_LIMIT = 2**31  # its ids are C's int

_NEEDS = {
    "hdl_graph_slam's types": records.HDL_EDGES,
    "Vertigo's types": [
        "VERTEX_SWITCH",
        "EDGE_SWITCH_PRIOR",
        *records.SWITCHABLES,
        *records.MAXMIXES,
    ],
    "the max-mixture types": records.MIXTURES,
    "an old release": [records.OLD_POINT_TAG, "EDGE_PROJECT_P2MC_INTRINSICS"],
    "GTSAM": [records.BEARING_RANGE_TAG],
}


def foreign_records(tags: Iterable[str]) -> list[str]:
    written = dict.fromkeys(tags)
    return [
        f"g2o itself leaves out {', '.join(own)}. Loading those takes {need}."
        for need, known in _NEEDS.items()
        if (own := [tag for tag in written if tag in known])
    ]


def ids_past_int(ids: Iterable[Ids]) -> list[str]:
    largest = max((int(some.max(initial=0)) for some in ids), default=0)
    complaint = f"The ids reach {largest}, and g2o loads none past {ID_LIMIT - 1}, the largest int."
    return [complaint] * (largest >= ID_LIMIT)
