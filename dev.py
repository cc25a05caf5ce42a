"""Runs the example, the tests or the linters in `.venv`, which it sets up on first use.

Usage: python dev.py example | test [pytest options] | lint | reference | install EXTRAS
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
    run("pytest", *options)
elif task == ["lint"]:
    install("lint")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
elif task == ["reference"]:
    install("test")
    run("python", "docs/reference.py")
elif task == ["install"]:
    install(*options)
else:
    sys.exit(__doc__)
