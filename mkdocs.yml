site_name: factree
site_description: Factor graphs in Python
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/pose-graph.md
      - tutorials/slam.md
      - tutorials/curve-fit.md
      - tutorials/bundle-adjustment.md
      - tutorials/bayes-net.md
  - How-to guides:
      - how-to/coming-from.md
      - how-to/factors.md
      - how-to/grids.md
      - how-to/outside-code.md
      - how-to/matrices.md
      - how-to/time.md
      - how-to/outliers.md
      - how-to/mixtures.md
      - how-to/constraints.md
      - how-to/many-problems.md
      - how-to/smoother.md
      - how-to/fusion.md
      - how-to/inertial.md
      - how-to/cameras.md
      - how-to/uncertainty.md
      - how-to/diagnose.md
      - how-to/certify.md
      - how-to/gradients.md
      - how-to/pictures.md
      - how-to/files.md
      - how-to/merge.md
      - how-to/maps.md
      - how-to/gpu.md
      - how-to/mpi.md
      - how-to/discrete.md
      - how-to/elimination.md
  - Reference:
      - reference/conventions.md
      - reference/graphs.md
      - reference/geometry.md
      - reference/factors.md
      - reference/cameras.md
      - reference/inertial.md
      - reference/fusion.md
      - reference/solver.md
      - reference/constraints.md
      - reference/robust.md
      - reference/smoother.md
      - reference/linear.md
      - reference/gradients.md
      - reference/certificate.md
      - reference/gpu.md
      - reference/mpi.md
      - reference/discrete.md
      - reference/discrete-files.md
      - reference/formats.md
      - reference/maps.md
      - reference/plots.md
      - reference/command.md
      - reference/errors.md
      - reference/api.md
  - Design:
      - design/architecture.md
      - design/rejection.md
      - design/discrete.md
      - design/benchmarks.md
      - design/benchmarks-features.md
