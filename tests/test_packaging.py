import os
import subprocess
import sys
import zipfile

from tests.support.places import ROOT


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
