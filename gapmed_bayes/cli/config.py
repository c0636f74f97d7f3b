"""Reading analysis files and study files, which are TOML."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from gapmed_bayes.api.analysis import Analysis
from gapmed_bayes.api.inspection import describe_codes
from gapmed_bayes.core.errors import DataError, ModelError
from gapmed_bayes.core.options import ensure_list


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as TOML: {error}") from None


def read_analysis(path: Path) -> Analysis:
    """Read an analysis file. If its event codes are not set, the `ModelError` lists the codes in the data."""
    document = read_toml(path)
    try:
        return Analysis(**document)
    except ModelError as error:
        raise ModelError(
            "\n".join([str(error), *_describe_available_codes(document.get("data"), path.parent)])
        ) from None


def _describe_available_codes(data: Any, directory: Path) -> list[str]:
    """Return message lines that list the data's codes, if the [data] table `data` lacks its event codes."""
    if not isinstance(data, dict) or "file" not in data:
        return []
    required = ["terminal"] if "subjects" in data else ["recurrent", "terminal"]
    unset = [option for option in required if option not in data]
    if not unset:
        return []
    status_columns = [
        data[option] for option in ("status", "to_state", "subjects_status") if isinstance(data.get(option), str)
    ]
    sheets = {"file": data.get("sheet"), "subjects": data.get("subjects_sheet", data.get("sheet"))}
    lines = []
    for key, sheet in sheets.items():
        for file in ensure_list(data.get(key, []))[:1]:
            # A read error is reported once the options are valid.
            with suppress(DataError, ModelError):
                options = {"sheet": sheet, "encoding": data.get("encoding"), "decimal": data.get("decimal")}
                lines += describe_codes(directory / str(file), str(data.get("id", "")), status_columns, **options)
    format_hint = "as codes" if status_columns else "as the codes of a status column, or as the names of 0/1 columns"
    advice = f"Codes are never guessed. In [data], give {' and '.join(unset)} {format_hint}. The data have:"
    return [advice, *(f"  {line}" for line in lines)] if lines else []
