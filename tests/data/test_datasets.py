"""The public data sets. Downloads are tested against a server on loopback."""

import hashlib
import math
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gapmed_bayes as gm
from gapmed_bayes.data import datasets
from tests.public_data import load_dataset


@pytest.fixture
def published_path(tmp_path, monkeypatch):
    """Publish bladder1 on loopback in place of bundling it, with the downloads going to tmp_path / "cache"."""
    (tmp_path / "server/data").mkdir(parents=True)
    path = shutil.copy(datasets.locate_file("bladder1"), tmp_path / "server/data/bladder1.csv")
    download = {"repository_path": "data", "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    entry = datasets._read_entry("bladder1") | download
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "server")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setattr(datasets, "_read_entry", lambda _: entry)
        monkeypatch.setattr(datasets, "DOWNLOAD_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("GAPMED_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_load_dataset_downloads_once(published_path):
    assert gm.load_dataset("bladder1").n_subjects == 118
    published_path.unlink()
    assert gm.load_dataset("bladder1").n_subjects == 118


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_text("id\n")])
def test_failed_download_error_names_url_and_destination(published_path, corrupt_file, tmp_path):
    corrupt_file(published_path)
    with pytest.raises(gm.DataError, match=r"Save http://127.*/data/bladder1.csv as .*cache.bladder1.csv.*GAPMED_DATA"):
        gm.load_dataset("bladder1")
    assert not any((tmp_path / "cache").iterdir())


def test_load_dataset_does_not_overwrite_file_with_different_hash(published_path, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/bladder1.csv").write_text("user file")
    with pytest.raises(gm.DataError, match="SHA-256 differs"):
        gm.load_dataset("bladder1")
    assert (tmp_path / "cache/bladder1.csv").read_text() == "user file"


@pytest.mark.parametrize(
    ("name", "counts"), [("hfaction_cpx12", (741, 1391, 124)), ("bladder1", (118, 189, 29)), ("colon", (929, 468, 452))]
)
def test_bundled_data_sets_have_their_published_counts(name, counts):
    events = gm.load_dataset(name)
    assert (events.n_subjects, events.n_recurrences, events.n_terminal) == counts


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("hfaction", (426, 1022, 93)), ("readmission", (403, 458, 109)), ("colorectal", (150, 139, 121))],
)
def test_load_dataset_has_expected_counts_and_attribution(name, sizes):
    events = load_dataset(name)
    assert (events.n_subjects, events.n_recurrences, events.n_terminal) == sizes
    assert "GPL" in str(events)
    assert "et al." in str(events)


def test_pbcseq_has_oedema_onsets_bilirubin_and_transplants():
    """Of the 312 patients, 158 had D-penicillamine, 140 died and 29 had a transplant, in 1,945 visits."""
    events = gm.load_dataset("pbcseq")
    arms = events.summary(by="trt")
    assert arms.loc["subjects"].to_dict() == {"placebo": 154, "D-penicillamine": 158}
    assert arms.loc["dropouts"].tolist() == [17, 12]
    assert (events.n_recurrences, events.n_terminal, len(events.measurements)) == (139, 140, 1945)
    assert events.covariates.log_bilirubin_at_entry[1] == pytest.approx(math.log(14.5))
    assert events.to_frame().query("id == 2").stop.tolist() == [1790, 5169]
    assert "Markers: log_bilirubin (log bilirubin)." in str(events)


def test_colorectal_sizes_adds_a_marker_to_the_same_events():
    plain, with_sizes = load_dataset("colorectal"), load_dataset("colorectal_sizes")
    assert plain.measurements.empty
    assert with_sizes.to_frame().drop(columns="tumour_size_at_entry").equals(plain.to_frame())
    assert len(with_sizes.measurements) == 905
    assert with_sizes.summary().value["measurements after the exit"] == 1
