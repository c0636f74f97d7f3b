"""Reading a table from a data frame, delimited text, a workbook, or a file of a statistical package."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import LIMITS, DataError, enforce_limit, format_truncated_list, format_unknown_name
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.readers.reticulate_frames import validate_missing_values
from gapmed_bayes.data.readers.table import (
    FileOptions,
    Table,
    build_labelled_table,
    select_table_name,
    translate_parser_errors,
    validate_unique_names,
)

# The value of a formula that was written by a program and never calculated.
_UNCALCULATED = "#UNCALCULATED"

_HEADER_SEARCH_ROWS = 60  # the number of leading rows that are searched for the header

_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".sas7bdat", ".xpt", ".dta", ".sav", ".rds", ".rda")


class _TimeFormat(NamedTuple):
    """A display format for times, which is all that distinguishes a date from a number. A duration has no origin."""

    pattern: str
    origin: str | None
    seconds_per_unit: float


_SAS_DATES = (
    r"DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]|MONYY|YYMON|JULIAN"
    r"|(B|E|IS)8601DA|NLDATE[LMSW]?|EURDF(DD|DE|MY|WDX|WKX)"
)
_SAS_DATETIMES = r"DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX)|(B|E|IS)8601D[NTXZ]|NLDATM[LMSW]?|EURDFDT"
_SAS_TIME_FORMATS = (
    _TimeFormat(_SAS_DATES, "1960-01-01", 86400),
    _TimeFormat(_SAS_DATETIMES, "1960-01-01", 1),
    _TimeFormat(r"TIME(AMPM)?|HHMM|MMSS|TOD|(B|E|IS)8601TM", None, 1),
)
_STATA_TIME_FORMATS = (_TimeFormat(r"%-?T?D.*", "1960-01-01", 86400), _TimeFormat(r"%-?TC.*", "1960-01-01", 0.001))
_SPSS_TIME_FORMATS = (
    _TimeFormat(r"[AEJS]?DATE|DATETIME|YMDHMS|(Q|MO|WK)YR", "1582-10-14", 1),
    _TimeFormat(r"[DM]?TIME", None, 1),
)
_STATISTICAL_READERS = {
    ".sas7bdat": ("read_sas7bdat", _SAS_TIME_FORMATS),
    ".xpt": ("read_xport", _SAS_TIME_FORMATS),
    ".dta": ("read_dta", _STATA_TIME_FORMATS),
    ".sav": ("read_sav", _SPSS_TIME_FORMATS),
    ".zsav": ("read_sav", _SPSS_TIME_FORMATS),
}


def read_table(source: Any, options: FileOptions, id: str | None = None, allow_empty: bool = False) -> Table:
    """Read a path or a data frame as a `Table` with normalised column types.

    The column `id` identifies the header row, and is never parsed or rounded.
    """
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), options, id)
    elif isinstance(frame := as_frame(source), pd.DataFrame):
        table = Table(frame)
    else:
        raise DataError(f"The source must be a path or a data frame, not {type(source).__name__}.")
    enforce_limit("rows", len(table), DataError)
    is_id_in_index = id and id in table.frame.index.names and id not in table.frame
    frame = table.frame.reset_index() if is_id_in_index else table.frame
    frame = frame.rename(columns=lambda name: str(name).strip())
    validate_unique_names(frame.columns)
    id = value_parsing.find_column(id or "", frame)
    for name, column in frame.items():
        # As floats, long decimal ids could merge.
        if name == id and pd.api.types.infer_dtype(column) == "decimal":
            frame[name] = column.astype("str")
        else:
            frame[name] = value_parsing.mask_blank_text(value_parsing.normalize_dtype(column))
    table = replace(table, frame=frame).drop_empty_rows().convert_to_numbers(options.numeric, options.decimal)
    if not len(table) and not allow_empty:
        raise DataError("The table has no rows of data.")
    return table.convert_to_factors(options.categorical)


def as_frame(source: Any) -> Any:
    """Convert a polars or Arrow frame to pandas, and return any other `source` unchanged."""
    if isinstance(source, pd.DataFrame):
        validate_missing_values(source)
    return source.to_pandas() if hasattr(source, "to_pandas") else source


def _read_file(path: Path, options: FileOptions, id: str | None) -> Table:
    """Read a file with the reader for its suffix."""
    suffix = path.suffix.lower()
    if suffix in _STATISTICAL_READERS:
        return _read_statistical_file(path, options)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path)
    if suffix in (".rds", ".rda", ".rdata"):
        from gapmed_bayes.data.readers.r_files import read_r_file

        return read_r_file(path, options, id)
    if suffix in (".xlsx", ".xlsm"):
        return _read_workbook(path, options, id)
    if suffix in (".csv", ".tsv", ".tab", ".txt", ".dat"):
        return _read_delimited(path, options, id)
    raise DataError(f"{path}: {format_unknown_name('file type', suffix, _SUFFIXES)}")


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    with translate_parser_errors(path):
        arrow_table = parquet.read_table(path)
        frame = arrow_table.to_pandas()
    # Arrow restores a factor only if its levels are text, but pandas has noted which columns were factors.
    column_metadata = (arrow_table.schema.pandas_metadata or {}).get("columns", [])
    factors = [
        column["name"]
        for column in column_metadata
        if column["pandas_type"] == "categorical" and column["name"] in frame
    ]
    return Table(frame.astype(dict.fromkeys(factors, "category")))


def _read_delimited(path: Path, options: FileOptions, id: str | None) -> Table:
    """Read a delimited text file, detecting its encoding, delimiter, header row and column types."""
    grid, separator = _split_delimited(_decode_file(path, options.encoding), path)
    body, names = _split_header(_clean_grid(grid), id)
    text = body.frame.drop(columns=_find_text_indices(names, id, options))
    values = _parse_columns(text, options, is_semicolon_delimited=separator == ";")
    return _build_table(body, _resolve_na_text(_select_factors(body, names, options) | values, grid, options), names)


def _decode_file(path: Path, encoding: str | None) -> str:
    """Return the file's text in `encoding`, or else in a detected one. Raise a `DataError` if it is empty or binary."""
    from charset_normalizer import from_path

    with translate_parser_errors(path):
        if encoding:
            text = path.read_text(encoding).removeprefix("\ufeff")
        else:
            text = str(from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100).best() or "")
    if not text.strip() or "\0" in text:
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise DataError(
            f"{path} is empty, contains NUL characters, or is not text in {expected}. Check the file, or set encoding=."
        )
    return text


def _split_delimited(text: str, path: Path) -> tuple[pd.DataFrame, str]:
    """Detect the delimiter, and return the grid of text cells and that delimiter."""
    enforce_limit("rows", text.count("\n") - _HEADER_SEARCH_ROWS, DataError)
    leading_lines = [line for line in text[:1_000_000].splitlines()[: 4 * _HEADER_SEARCH_ROWS] if line.strip()]
    with translate_parser_errors(path):
        widths = {
            delimiter: [len(row) for row in csv.reader(leading_lines, delimiter=delimiter, skipinitialspace=True)]
            for delimiter in "\t;,| "
        }

    def score_delimiter(delimiter: str) -> float:
        """Score a delimiter by the number of rows with the modal cell count. A space has half the weight."""
        width, row_count = Counter(widths[delimiter]).most_common(1)[0]
        return (row_count + width / 1e4) * (width > 1) * (0.5 if delimiter == " " else 1)

    delimiter = max(widths, key=score_delimiter)
    with translate_parser_errors(path):
        grid = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            header=None,
            names=range(max(widths[delimiter])),
            index_col=False,
            dtype="str",
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            on_bad_lines="error",
        )
    return grid, delimiter


def _read_workbook(path: Path, options: FileOptions, id: str | None) -> Table:
    """Read an Excel sheet. Number, date and boolean cells keep their stored values, and only text is parsed."""
    with translate_parser_errors(path):  # openpyxl parses each row as it is read
        grid = _read_sheet(path, options.sheet, id)
    body, names = _split_header(_clean_grid(grid), id)
    text = body.frame
    stored = grid.set_axis(range(1, len(grid) + 1)).loc[text.index, text.columns]
    stored = stored.drop(columns=_find_text_indices(names, id, options))
    is_text = stored.map(lambda cell: isinstance(cell, str)).astype(bool)
    values = {}
    for index, parsed in _parse_columns(text[stored.columns].where(is_text), options).items():
        if value_parsing.is_numeric(parsed) or parsed.isna().all():
            values[index] = value_parsing.normalize_dtype(stored[index].mask(is_text[index], parsed.astype(object)))
        else:
            values[index] = text[index]
    values = _resolve_na_text(_select_factors(body, names, options) | values, grid, options)
    for index, column in text.items():
        if len(rows := column.index[column == _UNCALCULATED]):
            reason = f"the workbook stores no result for the formulas in rows {format_truncated_list(rows)}"
            values[index] = value_parsing.make_unreadable_column(
                reason, column, "Open it in a spreadsheet program, and save it."
            )
    return _build_table(body, values, names)


def _read_sheet(path: Path, sheet_name: str | None, id: str | None) -> pd.DataFrame:
    """Return the named sheet, or else the only one whose leading rows contain the column name `id`."""
    # pandas would read an error such as #VALUE! as an empty cell, which in a column of times means no event.
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True)) as workbook:
        headers = {sheet.title: _make_grid(_read_rows(sheet, _HEADER_SEARCH_ROWS)) for sheet in workbook.worksheets}
        names = [name for name, header in headers.items() if header.notna().any(axis=None)]
        names_with_id = [name for name in names if len(_find_rows_with_id(headers[name], id))]
        sheet_name = select_table_name(names_with_id, names, sheet_name)
        rows = _read_rows(workbook[sheet_name], LIMITS["rows"])
    if not any(cell.data_type == "f" for row in rows for cell in row):
        return _make_grid(rows)
    # openpyxl gives either the formulas or their results, so a sheet with formulas is read twice.
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        results = _read_rows(workbook[sheet_name], LIMITS["rows"])
    for formula_row, result_row in zip(rows, results, strict=True):
        for index, (formula, result) in enumerate(zip(formula_row, result_row, strict=True)):
            is_empty_text = result.data_type == "str"
            if formula.data_type == "f" and result.value is None and not is_empty_text:
                result_row[index] = None
    return _make_grid(results)


def _read_rows(sheet: Any, max_row_count: int) -> list[list[Any]]:
    sheet.reset_dimensions()  # some programs record a wrong size
    return [list(row) for row in islice(sheet.rows, max_row_count)]


def _make_grid(rows: Iterable[list[Any]]) -> pd.DataFrame:
    """Return the cells' values. None stands for a formula without a result."""
    values = ([_UNCALCULATED if cell is None else cell.value for cell in row] for row in rows)
    return pd.DataFrame(dict(enumerate(zip_longest(*values))), dtype=object)


def _clean_grid(grid: pd.DataFrame) -> pd.DataFrame:
    """Return the grid as cleaned text, indexed by line number."""
    return grid.apply(value_parsing.clean_text).set_axis(range(1, len(grid) + 1))


def _split_header(text: pd.DataFrame, id: str | None) -> tuple[Table, dict[int, str]]:
    """Return the named columns below the header row, and their names by column index.

    The header is the leading row that contains the name `id` and has the most non-blank cells. If no row contains
    `id`, it is the first nearly full row.
    """
    leading_rows = text.head(_HEADER_SEARCH_ROWS)
    cell_counts = leading_rows.notna().sum(axis=1).to_numpy()
    candidates = _find_rows_with_id(leading_rows, id)
    if len(candidates):
        header = candidates[cell_counts[candidates].argmax()]
    else:
        max_count = cell_counts.max()
        header = np.argmax(cell_counts >= (max_count - 1 if max_count > 2 else max_count))
    body = text.iloc[header + 1 :]
    names = leading_rows.iloc[header].tolist()
    first_column = body.iloc[:, 0].dropna()
    last_column = body.iloc[:, -1].dropna()
    if pd.isna(names[-1]) and len(last_column) and pd.notna(names[0]):
        if not first_column.is_unique or len(last_column) < len(first_column) / 2:
            raise DataError(
                f"Rows {format_truncated_list(last_column.index)} have more cells than the header has names. Name "
                "every column, and quote any cell that contains the delimiter."
            )
        names = [None, *names[:-1]]  # R's write.table leaves the row names without a heading
    names_by_index = {index: name for index, name in enumerate(names) if pd.notna(name)}
    # Empty rows are dropped first, since they would prevent TRUE and FALSE from being parsed as booleans.
    return Table(body[list(names_by_index)]).drop_empty_rows(), names_by_index


def _find_rows_with_id(grid: pd.DataFrame, id: str | None) -> np.ndarray:
    """Return the indices of the rows with a cell that equals the column name `id`, ignoring case."""
    return np.flatnonzero(grid.map(lambda cell: str(cell).strip().casefold() == (id or "\0").casefold()).any(axis=1))


def _find_text_indices(names: dict[int, str], id: str | None, options: FileOptions) -> list[int]:
    """Return the indices of the id and categorical columns, which are not parsed, so that 007 and 7 stay distinct."""
    columns = {value_parsing.find_column(name, names.values()) for name in (id or "", *options.categorical)}
    return [index for index, name in names.items() if name in columns]


def _select_factors(body: Table, names: dict[int, str], options: FileOptions) -> dict[int, pd.Series]:
    """Return the text of the categorical columns, by column index."""
    return {index: body.frame[index] for index in _find_text_indices(names, None, options)}


def _parse_columns(
    text: pd.DataFrame, options: FileOptions, is_semicolon_delimited: bool = False
) -> dict[int, pd.Series]:
    """Parse each column as numbers or booleans, if all its cells allow it. Codes with leading zeros stay text."""
    uses_decimal_comma = is_semicolon_delimited or any(
        value_parsing.has_decimal_comma(column) for _, column in text.items()
    )
    decimal = options.decimal or ("," if uses_decimal_comma else ".")
    is_decimal_explicit = options.decimal is not None
    return {
        index: column
        if value_parsing.is_zero_padded(column)
        else value_parsing.parse_values(column, decimal, is_decimal_explicit)
        for index, column in text.items()
    }


def _resolve_na_text(values: dict[int, pd.Series], grid: pd.DataFrame, options: FileOptions) -> dict[int, pd.Series]:
    """Apply `options.na_text` to the cells with the text "NA".

    If it is not set, a column with NA among similar codes, such as EU, is ambiguous and becomes unreadable.
    """
    resolved = dict(values)
    for index, column in values.items():
        if options.na_text == "missing" or not isinstance(column.dtype, pd.StringDtype) or not column.hasnans:
            continue
        cells = grid[index].iloc[column.index - 1]  # line numbers start at 1
        is_na_text = (cells.astype("str").str.strip() == "NA").to_numpy()
        levels = column.dropna().drop_duplicates()
        if not is_na_text.any() or levels.str.contains("^[0-9]").all():
            continue
        if options.na_text == "level":
            resolved[index] = column.mask(is_na_text, "NA")
        elif _has_codes_like_na(levels):
            reason = f"NA could be a missing value, or a code like {format_truncated_list(map(repr, levels))}"
            resolved[index] = value_parsing.make_unreadable_column(
                reason, column, "Read the data with na_text='level' or na_text='missing'."
            )
    return resolved


def _has_codes_like_na(levels: pd.Series) -> bool:
    """Return whether the levels are codes like NA: one has two capitals, or all are short and in capitals."""
    has_codes = levels.str.fullmatch("[A-Z]{2}").any() or levels.str.fullmatch("[A-Z]{2,5}").all()
    return bool(has_codes) and not value_parsing.is_flag(levels)


def _build_table(body: Table, values: dict[int, pd.Series], names: dict[int, str]) -> Table:
    """Return the table of named columns, taken from `values` if parsed and otherwise from `body`."""
    columns = {index: values.get(index, body.frame[index]) for index in names}
    merged_codes = {
        names[index]: message
        for index, column in values.items()
        if column.dtype.kind in "iuf"
        and (message := value_parsing.describe_merged_codes(body.frame[index], column, names[index]))
    }
    return Table(pd.DataFrame(columns, copy=False).rename(columns=names), notes=body.notes, merged_codes=merged_codes)


def _read_statistical_file(path: Path, options: FileOptions) -> Table:
    """Read a SAS, Stata or SPSS file with its labels, converting the columns that have a time format."""
    import pyreadstat

    reader_name, time_formats = _STATISTICAL_READERS[path.suffix.lower()]
    # pyreadstat converts only some date formats, and stops at a date that is out of range.
    with translate_parser_errors(path):
        frame, metadata = getattr(pyreadstat, reader_name)(
            str(path), encoding=options.encoding, row_limit=LIMITS["rows"] + 1, disable_datetime_conversion=True
        )
    frame = frame.set_axis(range(1, len(frame) + 1)).replace("", np.nan)
    formats = {
        name: _strip_format_width(display_format or "")
        for name, display_format in metadata.original_variable_types.items()
    }
    labels = dict(metadata.variable_value_labels)
    if time_formats is _SAS_TIME_FORMATS:
        catalogue = _read_sas_catalogue(path, options)
        labels |= {name: catalogue[format_name] for name, format_name in formats.items() if format_name in catalogue}
    for name, format_name in formats.items():
        column = value_parsing.normalize_dtype(frame[name])
        time_format = next((each for each in time_formats if re.fullmatch(each.pattern, format_name)), None)
        if time_format and value_parsing.is_numeric(column):
            column = value_parsing.convert_epoch_counts(column, time_format.origin, time_format.seconds_per_unit)
            labels.pop(name, None)
        elif metadata.readstat_variable_types[name] == "float":
            column = column.astype(np.float32)
        frame[name] = column
    return build_labelled_table(frame, labels, metadata.column_names_to_labels)


def _strip_format_width(display_format: str) -> str:
    """Return a format's name without its width, as a SAS catalogue stores it.

    $B6. is the format $B, six characters wide: a format's name cannot end in a digit.
    """
    return re.sub(r"\d*\.?\d*$", "", display_format.upper(), count=1)


def _read_sas_catalogue(path: Path, options: FileOptions) -> dict[str, dict[Any, str]]:
    """Return value labels by format name, from formats.sas7bcat and from the catalogue named like `path`."""
    import pyreadstat

    formats: dict[str, dict[Any, str]] = {}
    for catalogue in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
        if catalogue.exists():
            with translate_parser_errors(catalogue):
                _, metadata = pyreadstat.read_sas7bcat(str(catalogue), encoding=options.encoding)
            formats |= {_strip_format_width(name): labels for name, labels in metadata.value_labels.items()}
    return formats
