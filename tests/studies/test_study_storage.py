"""A study's fingerprint, saved formats and resumption after a failure."""

import json
import shutil
import subprocess
import sys
import threading
import time
import tomllib

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import gapmed_bayes as gm
from gapmed_bayes.cli import main
from gapmed_bayes.cli.study import build_study
from gapmed_bayes.studies.study import simulate_trial
from tests.studies.helpers import STUDY_OPTIONS, run_study

# The tests of process handling compare runs with each other, so they use models that are fast to fit.
FAST_STUDY = """
truth = "I"
n = 100
replicates = 16
seed = 3
fit = { method = "laplace", chains = 1, draws = 50 }
effects = { exposure = "z", reference = 0, comparison = 1, times = [0.5] }
models.adjusted = { recurrent = "z + x", terminal = { formula = "z", mediator = "count" }, frailty = "none" }
models.unadjusted = { recurrent = "z", terminal = { formula = "z", mediator = "count" }, frailty = "none" }
averages.stacked = { models = ["adjusted", "unadjusted"] }
"""


@pytest.fixture
def study_file(tmp_path):
    (tmp_path / "study.toml").write_text(FAST_STUDY)
    return tmp_path / "study.toml"


@pytest.fixture(scope="module")
def uninterrupted_summary():
    return run_study(build_study(tomllib.loads(FAST_STUDY))).summary()


def count_saved_replicates(directory):
    return len(list(directory.glob("replicates/*.json")))


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_study_fingerprints_and_seeds_match_format_1():
    """The expected values come from commit 3996635."""
    setting = gm.paper_setting("I")
    study = gm.Study(setting, n=[200], **STUDY_OPTIONS)
    assert study.fingerprint() == "f8c726c5ae81bd84397ec9b31354ad2ec12ae7d6bb587d5d7e506c02d4f85b2d"
    data, options = simulate_trial(study, 200, 1)
    assert (len(data.recurrences), data.exit.sum(), options.seed) == (624, pytest.approx(194.724446), 1103806155)
    priors = {"loading": gm.Prior("StudentT", nu=4, sigma=1, mu=0), "terminal_coef": gm.Prior(sigma=2, mu=0)}
    table = pd.DataFrame({"z": [0, 1, 0, 1], "x": [0.1, 0.2, 0.7, 0.9]})
    study = gm.Study(
        setting.replace(model=setting.model.replace(priors=priors), covariates=table), n=200, **STUDY_OPTIONS
    )
    assert study.fingerprint() == "918825a3ea65733c27716431fddaff9b0afe0ee50fe60595cbd7b810a4c9de53"


def test_study_resumes_from_format_1(root, tmp_path):
    directory = shutil.copytree(root / "tests/reference/study_v1_resumable", tmp_path / "study")
    before = gm.load_study(directory).estimates()
    (directory / "replicates/000001.json").unlink()
    after = run_study(gm.Study(gm.paper_setting("I"), n=200, replicates=2, **STUDY_OPTIONS), directory).estimates()
    np.testing.assert_allclose(after.estimate, before.estimate, atol=0.01)
    assert after.estimate[:3].equals(before.estimate[:3])
    assert gm.load_study(directory).summary().n.tolist() == [200] * 3


def test_load_study_reads_format_2_and_rejects_newer_format(root, tmp_path):
    directory = shutil.copytree(root / "tests/reference/study_v2", tmp_path / "study")
    pd.testing.assert_frame_equal(gm.load_study(directory).summary(), pd.read_csv(directory / "study.csv"))
    (directory / "study.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(gm.DataError, match="newer"):
        gm.load_study(directory)


@pytest.mark.slow
def test_killed_study_resumes_to_same_summary(study_file, uninterrupted_summary, tmp_path, capsys):
    output_directory = tmp_path / "out"
    with subprocess.Popen(
        [sys.executable, "-m", "gapmed_bayes", "study", study_file, "--out", output_directory], start_new_session=True
    ) as process:
        wait_until(lambda: count_saved_replicates(output_directory) >= 3)
        subprocess.run(["kill", "-9", "--", f"-{process.pid}"], check=True)
    assert count_saved_replicates(output_directory) < 16
    assert main(["study", str(study_file), "--out", str(output_directory)]) == 0
    pd.testing.assert_frame_equal(gm.load_study(output_directory).summary(), uninterrupted_summary)
    assert (output_directory / "study.png").stat().st_size > 10_000
    study_file.write_text(FAST_STUDY.replace("n = 100", "n = 101"))
    assert main(["study", str(study_file), "--out", str(output_directory)]) == 2
    assert "a different study" in capsys.readouterr().err


@pytest.mark.slow
def test_study_completes_when_dask_worker_is_killed(study_file, uninterrupted_summary, tmp_path):
    output_directory = tmp_path / "out"
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        worker = next(iter(cluster.workers.values()))
        killed_address, saved_counts = worker.worker_address, []

        def kill_worker():
            wait_until(lambda: count_saved_replicates(output_directory) >= 2)
            subprocess.run(["kill", "-9", str(worker.pid)], check=True)
            saved_counts.append(count_saved_replicates(output_directory))

        threading.Thread(target=kill_worker).start()
        assert (
            main(["study", str(study_file), "--out", str(output_directory), "--scheduler", cluster.scheduler_address])
            == 0
        )
        assert saved_counts[0] < 16
        assert killed_address not in client.nthreads()
    pd.testing.assert_frame_equal(gm.load_study(output_directory).summary(), uninterrupted_summary)


def test_load_study_reads_format_1(root):
    directory = root / "tests/reference/study_v1"
    result, expected = gm.load_study(directory), pd.read_csv(directory / "study.csv").drop(columns="coverage_error")
    pd.testing.assert_frame_equal(result.summary()[list(expected)], expected)
    assert (result.summary().coverage_error > 0.1).all()  # that release gave 0, for two replicates
    assert len(result.estimates()) == 6
    assert result.power().power.tolist() == [1]
    assert result.plot().axes


def test_study_refuses_to_resume_with_different_default_priors(root, study_file, tmp_path, capsys):
    directory = shutil.copytree(root / "tests/reference/study_v1", tmp_path / "old")
    (directory / "study.csv").unlink()  # the CLI refuses to overwrite a file that it did not record
    assert main(["study", str(study_file), "--out", str(directory)]) == 2
    assert "other default priors" in capsys.readouterr().err
