"""Tests of an installation outside the repository."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_concurrent_cold_cache_fits_write_nothing_to_install_directory(root, tmp_path):
    install_directory = tmp_path / "site/gapmed_bayes"
    shutil.copytree(root / "gapmed_bayes", install_directory, ignore=shutil.ignore_patterns("__pycache__"))
    installed_paths = sorted(install_directory.rglob("*"))
    environment = os.environ | {
        "PYTHONPATH": str(install_directory.parent),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_OPT": "1",  # compiles faster
    }
    environment.pop("NUMBA_CACHE_DIR", None)
    script = (
        "import pathlib, sys; sys.path.append(pathlib.Path());"  # notebooks often put a Path in sys.path
        f"import gapmed_bayes as gm; assert gm.__file__.startswith({str(install_directory)!r});"
        "print(gm.JointModel('treatment').fit(gm.load_dataset('bladder1'), seed=1, draws=100, progress=False))"
    )

    def start_process():
        return subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", script], env=environment, cwd=tmp_path, stdout=subprocess.PIPE
        )

    cold_cache_processes = [start_process(), start_process()]
    cold_cache_outputs = [process.communicate()[0] for process in cold_cache_processes]
    warm_cache_output = start_process().communicate()[0]
    assert b"mediator_coef" in warm_cache_output
    assert cold_cache_outputs == [warm_cache_output] * 2
    assert sorted(install_directory.rglob("*")) == installed_paths
