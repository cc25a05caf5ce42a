import os
import re
import subprocess
import sys
import zipfile

from tests.support.places import ROOT

# What NumPy 1.26 or SciPy 1.11 lacks. CI runs on those; this tells sooner.
TOO_NEW = re.compile(
    r"\.mT\b|isotonic_regression|scalar_first="
    r"|np\.(linalg\.(cross|diagonal|matmul|matrix_norm|outer|svdvals|trace|vector_norm)"
    r"|(linalg\.)?(matrix_transpose|vecdot)|a(cos|sin|tan|tan2)h?|astype|bitwise_count|bool|concat"
    r"|cumulative_\w+|isdtype|matvec|permute_dims|pow|strings|trapezoid|unique_\w+|unstack|vecmat)\b"
)


def test_the_source_keeps_to_the_oldest_numpy_and_scipy():
    """For `.mT`, write `.swapaxes(-1, -2)`."""
    found = [
        f"{path.relative_to(ROOT)}:{number}: {match[0]}"
        for path in (ROOT / "src").rglob("*.py")
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        if (match := TOO_NEW.search(line))
    ]
    assert not found


def test_the_wheel_is_pure_and_solves_a_file_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("factree-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "factree/py.typed" in archive.namelist()
        archive.extractall(tmp_path / "site")
    script = (
        "import factree as ft, sys; print(ft.__file__, ft.solve(ft.read(sys.argv[1])).converged)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, ROOT / "examples" / "streets.g2o"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert output.split() == [str(tmp_path / "site" / "factree" / "__init__.py"), "True"]
