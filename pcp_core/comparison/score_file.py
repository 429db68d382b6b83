"""Reads a CSV file of scores, as trainers and spreadsheets write it."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from pcp_core.comparison.statistics import Score
from pcp_core.errors import PcpError, format_suggestion, format_truncated_list

_MAX_MEBIBYTES = 16
_KEY_COLUMNS = ("arm", "seed", "data")
_MISSING_VALUES = {"", "-", "\N{EN DASH}", "—", "na", "n/a", "#n/a", "nan", "null", "none"}
# An integer part may be grouped by spaces, by apostrophes or by the mark that is not decimal.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?=[.,]?\d)([1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+|\d*)([{decimal}]\d*)?"
        r"(e[+-]?\d{1,2})?",
        re.ASCII | re.IGNORECASE,
    )
    for decimal, group in (".,", ",.")
}


class _Cell(NamedTuple):
    location: str
    text: str

    @property
    def number_text(self) -> str:
        return self.text.removesuffix("%").rstrip().replace("−", "-")

    def list_decimal_marks(self) -> set[str]:
        return {m for m, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(self.number_text)}


class ScoreFile(NamedTuple):
    scores: list[Score]
    arms: list[str]
    metrics: list[str]
    notes: list[str]
    """What was left out."""


def read_score_file(path: Path, ignored: Collection[str], decimal: str | None) -> ScoreFile:
    """Read every column of numbers as a metric, except the key columns and `ignored`."""
    delimiter, header, rows = _read_table(path)
    ignored = {match_name(name, header, "--ignore") for name in ignored}
    columns = {
        name.casefold() if name.casefold() in _KEY_COLUMNS else name: [row[index] for row in rows]
        for index, name in enumerate(header)
        if name and name not in ignored
    }
    if not {"arm", "seed"} <= columns.keys():
        raise PcpError("--ignore cannot name the columns arm and seed.")
    keys = _parse_keys(columns.pop("arm"), columns.pop("seed"), columns.pop("data", None))
    metrics, notes = {}, []
    for name, cells in columns.items():
        present = {
            key: cell
            for key, cell in zip(keys, cells, strict=True)
            if cell.text.casefold() not in _MISSING_VALUES
        }
        if not any(re.match(r"[^\w]*\d", cell.text) for cell in present.values()):
            notes.append(f"The column '{name}' has no numbers, and is left out.")
            continue
        metrics[name] = present
        if missing := [
            ", ".join(filter(None, (a, f"seed {s}", d)))
            for a, s, d in keys
            if (a, s, d) not in present
        ]:
            listed = format_truncated_list((f"({run})" for run in missing), 5)
            notes.append(f"'{name}' is missing for {listed}.")
    if not metrics:
        raise PcpError(f"{path} has no scores; expected a column of numbers for each metric.")
    file_marks = _find_decimal_marks([c for cells in metrics.values() for c in cells.values()])
    scores = []
    for name, present in metrics.items():
        cells = list(present.values())
        mark = decimal or _select_decimal_mark(name, cells, file_marks, delimiter)
        values = _parse_numbers(name, cells, mark)
        scores += [Score(*key, name, value) for key, value in zip(present, values, strict=True)]
    return ScoreFile(scores, list(dict.fromkeys(key[0] for key in keys)), list(metrics), notes)


def match_name(name: str, choices: Sequence[str], option: str) -> str:
    """Return the one of `choices` that equals `name`, ignoring case."""
    for choice in choices:
        if choice.casefold() == _normalize_text(name).casefold():
            return choice
    raise PcpError(
        f"{option}='{name}' is not in the file.{format_suggestion(name, choices)} "
        f"Expected one of: {format_truncated_list(filter(None, choices))}."
    )


def _normalize_text(text: str) -> str:
    visible = re.sub("[\ufeff\u200b\u200e\u200f\u00ad]", "", text)  # pasted text has these
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def _read_table(path: Path) -> tuple[str, list[str], list[list[_Cell]]]:
    """Return the delimiter, the header, and the rows that are not empty."""
    if path.stat().st_size > _MAX_MEBIBYTES << 20:
        raise PcpError(f"{path} is larger than {_MAX_MEBIBYTES} MiB, the limit for scores.")
    try:
        with path.open(encoding="utf-8-sig") as stream:
            lines = stream.readlines()
    except UnicodeDecodeError as error:
        raise PcpError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    start, delimiter = _find_header(path, lines)
    records = _iterate_records(path, lines, start, delimiter)
    header, rows = [cell.text for cell in next(records)], []
    names = [name.casefold() for name in header]
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise PcpError(f"{path} has two columns named '{duplicates[0]}'.")
    for cells in records:
        if [cell.text for cell in cells] == header:  # concatenated files repeat it
            continue
        # pandas writes its index as a first column without a name.
        unnamed = [c for i, c in enumerate(cells) if i and c.text and not any(header[i : i + 1])]
        if unnamed:
            raise PcpError(
                f"{unnamed[0].location}: '{unnamed[0].text}' is in a column without a name. "
                f"Name the column, or quote the values that contain '{delimiter}'."
            )
        rows.append(cells + [_Cell(cells[0].location, "")] * (len(header) - len(cells)))
    return delimiter, header, rows


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    for index, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            names = {_normalize_text(text).strip('"').casefold() for text in line.split(delimiter)}
            if {"arm", "seed"} <= names:
                return index, delimiter
    first_line = next(filter(None, map(str.strip, lines)), "")[:100]
    raise PcpError(
        f"{path} needs a header with the columns arm, seed and one for each metric, but starts "
        f"with {first_line!r}."
    )


def _iterate_records(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[list[_Cell]]:
    # Strict parsing detects an unclosed quote, but rejects spaces after a closing one.
    lines = [re.sub(rf'" +(?=[{delimiter}]|$)', '"', line) for line in lines[start:]]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while reader.line_num < len(lines):
        location = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = [_Cell(location, _normalize_text(text)) for text in next(reader)]
        except csv.Error as error:
            raise PcpError(f"{location}: a quote is not closed ({error}).") from error
        if any(cell.text for cell in cells):
            yield cells


def _parse_keys(
    arms: list[_Cell], seeds: list[_Cell], test_sets: list[_Cell] | None
) -> list[tuple[str, int, str]]:
    """Return the arm, seed and test set of each row."""
    locations: dict[tuple[str, int, str], str] = {}
    spellings: dict[tuple[str, str], str] = {}
    for index, ((location, arm), seed) in enumerate(zip(arms, seeds, strict=True)):
        names = {"arm": arm} | ({"data": test_sets[index].text} if test_sets else {})
        for column, name in names.items():
            if not name:
                raise PcpError(f"{location}: the column {column} is empty. Fill it in every row.")
            if (other := spellings.setdefault((column, name.casefold()), name)) != name:
                raise PcpError(f"{location}: '{name}' was '{other}' before. Use one spelling.")
        if not (match := re.fullmatch(r"(\d{1,20})([.,]0{1,2})?", seed.text)):
            raise PcpError(
                f"{location}: the seed of '{arm}' is '{seed.text}'; expected an integer. Remove "
                "any row of totals or notes."
            )
        key = (arm, int(match[1]), names.get("data", ""))
        if key in locations:
            raise PcpError(
                f"{location}: '{arm}' has the seed {key[1]} twice, first in {locations[key]}. "
                "Keep one row for each run, or name the test sets in a column 'data'."
            )
        locations[key] = location
    return list(locations)


def _find_decimal_marks(cells: list[_Cell]) -> set[str]:
    """Return the decimal marks of the `cells` that are a number with only one of the two."""
    return {
        mark for cell in cells if len(marks := cell.list_decimal_marks()) == 1 for mark in marks
    }


def _select_decimal_mark(
    name: str, cells: list[_Cell], file_marks: set[str], delimiter: str
) -> str:
    marked = [cell for cell in cells if re.search("[.,]", cell.text)]
    marks = _find_decimal_marks(cells) or file_marks
    if len(marks) == 1 or not marked:
        return min(marks or ".")
    used = {mark for cell in marked for mark in ".," if mark in cell.text}
    # All are like 1.234 or 1,234. The delimiter implies the locale, unless integers contradict it.
    default = "," if delimiter == ";" else "."
    has_integers = any(re.fullmatch(r"\d{3}", cell.text) for cell in cells)
    if used == {default} and not has_integers:
        return default
    examples = {mark: next(c for c in marked if mark in c.text) for mark in sorted(used)}
    listed = " and ".join(f"'{cell.text}' ({cell.location})" for cell in examples.values())
    raise PcpError(
        f"The decimal mark of '{name}' is ambiguous in {listed}. Use one mark, and pass "
        "--decimal . or --decimal , to name it."
    )


def _parse_numbers(name: str, cells: list[_Cell], mark: str) -> Iterator[float]:
    for cell in cells:
        if mark not in cell.list_decimal_marks():
            raise PcpError(
                f"{cell.location}: {name} is '{cell.text}'; expected a finite number such as "
                f"0{mark}5, or an empty cell. If it is no metric, pass --ignore."
            )
        if (is_percent := cell.text.endswith("%")) != cells[0].text.endswith("%"):
            raise PcpError(
                f"{cell.location}: {name} is '{cell.text}', but '{cells[0].text}' in an earlier "
                "row. Write all of a column with a percent sign, or none."
            )
        digits = re.sub(rf"[^\deE{mark}+-]", "", cell.number_text).replace(mark, ".")
        yield float(Decimal(digits).scaleb(-2 * is_percent))
