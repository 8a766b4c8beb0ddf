"""Runs ./run with real interpreters, on a minimal project whose command prints its Python version."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.daemons import REPO

UNSUPPORTED_PYTHON = Path("/usr/bin/python3")  # Debian 12's is 3.11
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "tiny"
version = "1"
scripts = { finish-guard = "tiny:main" }
"""


def find_python(version):
    return Path(subprocess.check_output([REPO / ".ci/python", version], text=True).strip())


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "a clone"
    clone.mkdir()
    for name in ("run", ".python-version"):
        shutil.copy(REPO / name, clone)
    (clone / "pyproject.toml").write_text(PROJECT)
    (clone / "requirements.lock").touch()
    (clone / "tiny.py").write_text("import sys\ndef main(): print('%d.%d' % sys.version_info[:2])")
    return clone


@pytest.fixture
def bin_directory(tmp_path):
    """The only directory on PATH: Debian's programs, with the system Python as the only interpreter."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program == UNSUPPORTED_PYTHON or not program.name.startswith("python"):
            (directory / program.name).symlink_to(program)
    return directory


@pytest.fixture
def run_script(clone, bin_directory):
    def run_script(**variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYENV", "PYTHON"))}
        environment |= {"PATH": str(bin_directory), **variables}
        return subprocess.run(["./run"], cwd=clone, env=environment, capture_output=True, text=True, timeout=300)

    return run_script


@pytest.mark.parametrize(
    ("command", "version"),
    [
        pytest.param("python3", "3.15", id="python3"),
        pytest.param("python3.15", "3.15", id="python3.15"),
        pytest.param("python3.14", "3.14", id="python3.14"),
    ],
)
def test_script_finds_supported_python_and_installs_once(run_script, bin_directory, command, version):
    (bin_directory / command).unlink(missing_ok=True)
    (bin_directory / command).symlink_to(find_python(version))

    assert run_script().stdout == f"{version}\n"
    second_result = run_script()
    assert (second_result.stdout, second_result.stderr) == (f"{version}\n", "")


@pytest.mark.skipif(not shutil.which("pyenv"), reason="needs pyenv")
def test_script_works_when_pyenv_lacks_pinned_version(run_script, bin_directory, tmp_path):
    root = tmp_path / "pyenv"
    (root / "versions").mkdir(parents=True)
    (root / "versions/3.15.0").symlink_to(find_python("3.15").parents[1])
    subprocess.run(["pyenv", "rehash"], env=os.environ | {"PYENV_ROOT": str(root)}, check=True)

    assert run_script(PATH=f"{root}/shims:{bin_directory}").stdout == "3.15\n"


def test_script_replaces_venv_of_unsupported_or_unrequested_python(run_script, clone, bin_directory):
    subprocess.run([UNSUPPORTED_PYTHON, "-m", "venv", "--without-pip", clone / ".venv"], check=True)
    (next(clone.glob(".venv/lib/*/site-packages")) / "pip.py").touch()
    (bin_directory / "python3.15").symlink_to(find_python("3.15"))

    assert run_script().stdout == "3.15\n"
    assert run_script(PYTHON=str(find_python("3.14"))).stdout == "3.14\n"
    assert run_script().stdout == "3.14\n"


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="default"),
        pytest.param({"PYTHON": "python3"}, id="unsupported"),
        pytest.param({"PYTHON": "absent"}, id="missing"),
    ],
)
def test_unsupported_python_reports_error_and_keeps_venv(run_script, clone, variables):
    (clone / ".venv").mkdir()
    (clone / ".venv/kept").touch()
    result = run_script(**variables)

    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "needs Python 3.14 or later" in result.stderr
    assert (clone / ".venv/kept").exists()
