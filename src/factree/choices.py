"""The values of options, apart from the solver so that `factree --help` need not load it."""

from typing import Literal

Method = Literal["levenberg-marquardt", "gauss-newton", "dog-leg"]
LinearSolver = Literal[
    "auto",
    "cholesky",
    "qr",
    "dense-schur",
    "sparse-schur",
    "iterative-schur",
    "conjugate-gradients",
]
OrderingMethod = Literal[
    "auto", "natural", "minimum-degree", "multiple-minimum-degree", "amd", "colamd", "metis"
]
Robust = Literal["consensus", "gnc-tls", "gnc-gm", "switchable", "max-mixture", "rrr"]
Device = Literal["cpu", "cuda"]
Dialect = Literal["g2o", "gtsam", "toro", "isam", "covariance", "g2opy"]
Format = Literal[
    "g2o",
    "pyfg",
    "open3d",
    "bal",
    "bundler",
    "colmap",
    "colmap-text",
    "colmap-binary",
    "tum",
    "kitti",
]
DiscreteFormat = Literal["bif", "xmlbif", "hugin", "genie", "uai", "alist"]
TimeUnit = Literal["s", "ms", "us", "ns"]
