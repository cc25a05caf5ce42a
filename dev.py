"""Runs the project's tasks in `.venv`, which it sets up on first use.

Usage: python dev.py TASK

  example                  solve a small map
  test [--slow] [OPTIONS]  run pytest on all cores; --slow adds the tests that take minutes
  lint                     check the style, the types and the layers of imports
  docs                     build the manual in build/site; any warning is an error
  reference                rewrite the manual's API reference
  pictures                 redraw the manual's pictures
  install EXTRAS           only install, with these extras
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")


def run(program, *arguments):
    # Modules are compiled when first imported, not by pip, so that must be kept.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if code := subprocess.run([PROGRAMS / program, *arguments], cwd=ROOT, env=variables).returncode:
        sys.exit(code)


def install(extras=""):
    print("Bringing .venv up to date...", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    project = f".[{extras}]" if extras else "."
    run("python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable", project)


if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("factree needs Python 3.11 or later.")
task, options = sys.argv[1:2], sys.argv[2:]
if task == ["example"]:
    install()
    run("factree", "solve", "examples/streets.g2o")
elif task == ["test"]:
    install("test")
    run("pytest", "--numprocesses=logical", "--dist=worksteal", *options)
elif task == ["lint"]:
    install("lint")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
elif task == ["docs"]:
    install("docs")
    run("mkdocs", "build", "--strict")
elif task == ["reference"]:
    install("docs")
    run("python", "docs/reference.py")
elif task == ["pictures"]:
    install("docs")
    run("python", "docs/pictures.py")
elif task == ["install"]:
    install(*options)
else:
    sys.exit(__doc__)
