"""The public data sets: those that are bundled, and those that are downloaded from their publishers on first use."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from platformdirs import user_cache_path

from gapmed_bayes.core.errors import DataError, format_unknown_name
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.readers.sources import read_table
from gapmed_bayes.data.readers.table import FileOptions
from gapmed_bayes.data.reading import read_follow_up
from gapmed_bayes.data.value_parsing import parse_values

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
DOWNLOAD_URL = "https://raw.githubusercontent.com/"
DIRECTORY_VARIABLE = "GAPMED_DATA_DIR"


def read_dataset(name: str, **options: Any) -> FollowUp:
    """Return the named data set as follow-up data. `options` are arguments of `read_events`, such as `ties`."""
    entry = _read_entry(name)
    description = "{study} Cite {citation}. From the {source}; licence {licence}.".format(**entry)
    overrides = {option: value for option, value in options.items() if value is not None}
    source, tables = read_frame(name), dict[str, Any]()
    if name == "pbcseq":
        source, tables = _split_pbc_visits(source)
    if "measurements" in entry:
        tables["measurements"] = _locate_entry_file(name, entry | entry["measurements"])
    data = read_follow_up(source, Layout(**entry["read"] | tables | overrides, labels=entry["labels"]))
    return replace(data, about=description, randomised_columns=tuple(entry.get("randomised", ())))


def _split_pbc_visits(visits: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return the visits of pbcseq at which oedema began, and its tables of subjects and measurements."""
    previous_edema = visits.groupby("id").edema.shift()
    onsets = visits[(visits.edema > 0) & (previous_edema == 0)]
    subjects = visits[visits.day == 0].drop(columns=["day", "bili"])
    measurements = visits.assign(log_bilirubin=np.log(visits.bili))
    return onsets[["id", "day"]], {"subjects": subjects, "measurements": measurements}


def read_frame(name: str) -> pd.DataFrame:
    """Return a data set's rows. Its factors are plain text or numbers, so their levels are in alphabetical order."""
    frame = read_table(locate_file(name), FileOptions()).frame.drop(columns=_read_entry(name).get("unused", []))
    factors = frame.select_dtypes("category")
    return frame.assign(
        **{key: parse_values(column.astype("str"), ".", is_decimal_explicit=True) for key, column in factors.items()}
    )


def locate_file(name: str) -> Path:
    """Return the path of a data set's file, which is downloaded first if it is neither bundled nor cached."""
    return _locate_entry_file(name, _read_entry(name))


def _locate_entry_file(name: str, entry: dict[str, Any]) -> Path:
    """Return the path of `entry["file"]`, which belongs to the data set `name`."""
    if "sha256" not in entry:
        return BUNDLED_DIRECTORY / entry["file"]
    import pooch

    directory = Path(os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("gapmed_bayes") / "data")
    url, path = f"{DOWNLOAD_URL}{entry['repository_path']}/{entry['file']}", directory / entry["file"]
    if path.exists() and pooch.file_hash(path) != entry["sha256"]:  # pooch would replace it
        raise DataError(f"{path} is not the published file of {name!r}: its SHA-256 differs. Move or delete it.")
    try:
        return Path(pooch.retrieve(url, entry["sha256"], entry["file"], directory))
    except (OSError, ValueError) as error:
        raise DataError(
            f"The data set {name!r} could not be downloaded ({type(error).__name__}). Save {url} as {path}, or set "
            f"{DIRECTORY_VARIABLE} to a directory that contains that file. 'hfaction_cpx12' needs no download."
        ) from None


def _read_entry(name: str) -> dict[str, Any]:
    """Return a data set's entry in datasets.toml, or raise a `DataError` if `name` is unknown."""
    catalogue = tomllib.loads((BUNDLED_DIRECTORY / "datasets.toml").read_text("utf-8"))
    if name not in catalogue:
        raise DataError(format_unknown_name("data set", name, catalogue))
    entry = catalogue[name]
    base = catalogue.get(entry.get("extends"), {})
    return base | entry | {table: base.get(table, {}) | entry[table] for table in ("read", "labels")}
