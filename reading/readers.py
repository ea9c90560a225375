"""Files as people save them, to records: a dict for each row, with its place. Imports no torch.

Parquet, JSON, JSON Lines, CSV and TSV, gzipped or not, Hugging Face data sets, reasoning-gym's
tasks, and rows in memory. Nothing here guesses a type: a CSV cell is text, so 007 stays 007.
"""

import csv
import gzip
import hashlib
import io
import itertools
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import CharsetMatch, from_bytes

from config import IN_MEMORY, UserError, check_choice, require
from reading import gym

MAX_ROW_SIZE = 2**24  # characters
MAX_NESTING = 32
MAX_TEXT_SIZE = 2**31  # bytes, after unzipping
MAX_TITLE_LINES = 50
ROWS_PER_BATCH = 256
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
TOO_DEEP = f"the row is nested over the limit of {MAX_NESTING} levels"
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".gz", ".xlsx")
HUB_NAME = re.compile(r"(?P<name>.+?)(:(?P<subset>[\w.-]+))?(@(?P<split>[^@]+))?")
ENCODINGS = ["utf_8", "utf_32", "utf_32_le", "utf_32_be", "utf_16", "utf_16_le", "utf_16_be"]
ENCODINGS += ["cp1252"]
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their marks
TABLE_KEYS = ("data", "rows", "examples", "items", "cases", "problems", "questions")
TABLE = re.compile(rf'"({"|".join(TABLE_KEYS)})"\s*:\s*\[')
SPACE, COMMA, CLOSING = (re.compile(rf"\s*{mark}\s*") for mark in ("", ",", r"(?=\])"))
TOTAL = re.compile(r"(?i)((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|totaal|totale|合计|总计):?")
FIGURE = re.compile(r"[-+$€£ \d.,%]*|=\w+\(.*\)")

Notify = Callable[[str], None]


class Record(NamedTuple):
    place: str  # such as "line 7"
    columns: dict[str, Any]
    delimiter: str = ""  # of a CSV file, whose cells are all text


def column_key(name: str) -> str:
    """What a column's name is compared by."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def read(source: str, split: str, known: Collection[str], notify: Notify) -> Iterator[Record]:
    """`split` is a data set's default one. A header is found by the column keys in `known`."""
    path = Path(os.path.expanduser(source))
    try:
        if source.startswith(IN_MEMORY):
            raise UserError("pass the rows to train() again, or evaluate on data.eval")
        if gym.task_of(source) is not None:
            yield from read_gym(source, split)
        elif os.path.isfile(path):
            yield from read_file(path, known, lambda notice: notify(f"{path}: {notice}"))
        else:
            yield from read_hub(source, split)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{source}: cannot be read: {error}") from None


def digest(sources: list[str], split: str) -> str:
    """A short hash of the sources' contents."""
    total = hashlib.sha256()
    for source in sources:
        path = os.path.expanduser(source)
        if os.path.isfile(path):
            with open(path, "rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        elif source.startswith(IN_MEMORY):  # its name holds its hash
            total.update(source.encode())
        else:
            for record in read(source, split, (), print):
                total.update(json.dumps(record.columns, default=str).encode())
    return total.hexdigest()[:16]


def check_limits(record: Record) -> None:
    def size(value: Any, depth: int) -> int:
        if not isinstance(value, dict | list):
            return len(value) if isinstance(value, str | bytes) else 1
        require(depth < MAX_NESTING, f"{record.place}: {TOO_DEEP}")
        items = value.values() if isinstance(value, dict) else value
        return sum(size(item, depth + 1) for item in items)

    require(size(record.columns, 0) <= MAX_ROW_SIZE, f"{record.place}: {TOO_LARGE}")


def read_file(path: Path, known: Collection[str], notify: Notify) -> Iterator[Record]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with gzip.open(path) if zipped else path.open("rb") as stream:
        magic = stream.read(4)
        stream.seek(0)
        if magic == b"PAR1" or suffix == ".parquet":
            yield from read_parquet(io.BytesIO(read_bytes(stream)) if zipped else stream)
            return
        is_workbook = magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
        require(not is_workbook, "this is a workbook or a zip archive: save the rows as CSV")
        text = decode(read_bytes(stream), notify)
    first = NOT_SPACE.search(text)
    if first is None:
        raise UserError("the file is empty")
    if "json" in suffix or (first[0] in "[{" and suffix not in (".csv", ".tsv")):
        yield from read_json(text, notify)
    else:
        yield from read_csv(text, known, "\t,;|" if suffix == ".tsv" else ",;\t|", notify)


def read_parquet(stream: Any) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        yield from read_arrow(pyarrow.parquet.ParquetFile(stream).iter_batches(ROWS_PER_BATCH))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"this is no whole Parquet file: {error}") from None


def read_hub(source: str, split: str) -> Iterator[Record]:
    """NAME[:SUBSET][@SPLIT], where NAME is on the hub or a folder."""
    parts: Any = HUB_NAME.fullmatch(source)
    name = os.path.expanduser(parts["name"] if parts else source)
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.lower().endswith(SUFFIXES)
    require(is_name or os.path.isdir(name), "there is no such file")
    try:
        import datasets
    except ImportError:
        raise UserError("no such file. To load a data set by name: pip install datasets") from None
    try:
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            rows = datasets.load_from_disk(name)  # as save_to_disk wrote it
            if isinstance(rows, dict):
                check_choice("its split", parts["split"] or split, rows)
                rows = rows[parts["split"] or split]
            else:
                require(not parts["split"], "this folder holds one split only: leave @SPLIT out")
        else:
            rows = datasets.load_dataset(name, parts["subset"], split=parts["split"] or split)
    except UserError:
        raise
    except Exception as error:  # the library, the hub and pyarrow each have their own types
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"no such file, and no data set NAME[:SUBSET][@SPLIT]: {cause}") from None
    yield from read_arrow(rows.with_format("arrow").iter(ROWS_PER_BATCH))


def read_gym(source: str, split: str) -> Iterator[Record]:
    for number, entry in gym.entries(source, split).items():
        columns = {"task": gym.NAME, "question": entry.question, "answer": entry.answer}
        yield Record(f"problem {number}", columns | {gym.ENTRY: [source, split, number]})


def read_arrow(batches: Iterable[Any]) -> Iterator[Record]:
    numbers = itertools.count(1)
    for batch in batches:
        nested_types = sum(str(kind).count("<") for kind in batch.schema.types)
        may_be_over = batch.nbytes > MAX_ROW_SIZE or nested_types >= MAX_NESTING
        for columns in batch.to_pylist():
            record = Record(f"row {next(numbers)}", columns)
            if may_be_over:
                check_limits(record)
            yield record


def read_memory(rows: Iterable[Any]) -> tuple[str, list[Record]]:
    """Dicts or a `datasets.Dataset`: a name for them as a source, and their records."""
    records, total = [], hashlib.sha256()
    for number, row in enumerate(rows if isinstance(rows, Iterable) else [rows], 1):
        require(
            isinstance(row, Mapping) and all(isinstance(name, str) for name in row),
            f"rows must be a list of dicts or a data set's split, but row {number} is {row!r:.60}",
        )
        records.append(Record(f"row {number}", plain_values(dict(row))))
        total.update(repr(records[-1].columns).encode())
    return f"{IN_MEMORY}:{total.hexdigest()[:16]}", records


def plain_values(value: Any) -> Any:
    """As a file would give them: the arrays of NumPy, pandas and torch become lists."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    return plain_values(value.tolist()) if hasattr(value, "tolist") else value


def read_bytes(stream: Any) -> bytearray:
    """In pieces, so that a small gzip file with no end to it is refused early."""
    raw = bytearray()
    while piece := stream.read(4 * MAX_ROW_SIZE):  # a character has four bytes at most
        has_row_end = len(piece) < 4 * MAX_ROW_SIZE or any(end in piece for end in b"\n\r}")
        if not has_row_end:
            line = raw.count(b"\n") + 1
            raise UserError(f"line {line}: {TOO_LARGE}")
        raw += piece
        require(len(raw) <= MAX_TEXT_SIZE, "text files are limited to 2 GB: convert it to Parquet")
    return raw


def decode(raw: bytes | bytearray, notify: Notify | None = None) -> str:
    """Windows-1252 reads nearly anything, so it is accepted only with a notice."""
    # The first valid reading, since `best` can take UTF-8 with many symbols for something else.
    readings = from_bytes(raw, threshold=inf, cp_isolation=ENCODINGS, preemptive_behaviour=False)
    found = min(filter(is_text, readings), key=lambda r: ENCODINGS.index(r.encoding), default=None)
    if found is None or found.encoding == "cp1252":
        as_utf8 = raw.decode("utf-8", "replace")
        line = as_utf8.count("\n", 0, as_utf8.find("\ufffd")) + 1
        if found is None or not as_utf8.replace("\ufffd", "").isascii():  # partly UTF-8
            raise UserError(f"line {line} is not valid UTF-8: save the file as UTF-8")
        if notify is None:
            raise UserError(f"line {line} is not UTF-8: save the file as UTF-8")
        notify(f"line {line} is not UTF-8, so the file is read as Windows-1252")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")


def is_text(reading: CharsetMatch) -> bool:
    """At too narrow a width, text has NULs. Wrongly read as UTF-16, it has no lines or objects."""
    has_shape = "16" not in reading.encoding or reading.bom or re.search("[\n\r{]", str(reading))
    return bool(has_shape) and "\0" not in str(reading)[:4]


def read_json(text: str, notify: Notify) -> Iterator[Record]:
    """Objects one after another, an array of them, or such an array under a key like `data`."""
    line, start, end = 1, 0, 0
    while found := NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        is_first, start = end == 0, found.start()
        try:
            value, end = json_at(text, start)
        except OverflowError:  # too large for a row, so it must be a table of them
            value, end = yield from read_large_table(text, start, line)
            require(isinstance(value, list) or unwrapped(value) == [], f"line {line}: {TOO_LARGE}")
        if end - start > MAX_ROW_SIZE or (is_first and not NOT_SPACE.search(text, end)):
            whole, value = value, unwrapped(value)
            beside = whole.items() if value is not whole else ()
            if texts := [key for key, text in beside if isinstance(text, str) and " " in text]:
                notify(f"texts beside its rows are left unused: {', '.join(texts)}")
        value = as_row(value)
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield json_record(f"item {number} from line {line}", item)
        else:
            yield json_record(f"line {line}", value)


def json_record(place: str, value: Any) -> Record:
    record = Record(place, as_row(value))
    require(isinstance(record.columns, dict), f'{place}: expected a row like {{"question": ...}}')
    check_limits(record)
    return record


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and its end. OverflowError if it is longer than a row may be.

    The parser gets ever longer pieces and never the whole, which can take 25 times its size.
    """

    def place(offset: int = 0) -> int:
        return 1 + text.count("\n", 0, start + offset)

    for size in (2**12, 2**16, 2**20, MAX_ROW_SIZE):
        piece = text[start : start + size]
        try:
            value, end = DECODER.raw_decode(piece)
            return value, start + end
        except json.JSONDecodeError as error:
            is_at_cut = error.pos > size - 12 or error.msg.startswith("Unterminated")
            if not (is_at_cut and start + size < len(text)):
                # A torn line shows only on the next one, where the parser expects it to go on.
                at = place(0 if (error.lineno, error.colno) == (2, 1) else error.pos)
                raise UserError(f"line {at}: bad JSON: {error.msg.removesuffix(' at')}") from None
        except RecursionError:
            raise UserError(f"line {place()}: {TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"line {place()}: {error}") from None
    raise OverflowError


def read_large_table(text: str, start: int, line: int) -> Generator[Record, None, tuple[Any, int]]:
    """Its rows, one at a time. Returns what is left of it without them, and its end."""
    number, opening = 0, None
    for found in itertools.islice(TABLE.finditer(text, start, start + MAX_ROW_SIZE), 10):
        with suppress(ValueError, RecursionError):  # then the key is not at the top
            json.loads(text[start : found.end()] + "]}")
            opening = found.end()
            break
    end = opening = start + 1 if text[start] == "[" else opening
    try:
        if end is None:
            raise OverflowError
        while not (closing := CLOSING.match(text, end)):
            gap = (COMMA if number else SPACE).match(text, end)
            number += 1
            if gap is None:
                raise UserError(f"line {text.count(chr(10), 0, end) + 1}: bad JSON: no , or ]")
            item, end = json_at(text, gap.end())
            yield json_record(f"item {number} from line {line}", item)
        head, end = text[start:opening], closing.end()
        rest, length = json_at(head + text[end : end + MAX_ROW_SIZE], 0)
    except OverflowError:
        place = f"item {number} from line {line}" if number else f"line {line}"
        raise UserError(f"{place}: {TOO_LARGE}") from None
    return rest, end + length - len(head)


def as_row(value: Any) -> Any:
    """A conversation may stand for a row."""
    first = value[0] if isinstance(value, list) and value else None
    keys = first.keys() if isinstance(first, dict) else set()
    return {"messages": value} if keys in ({"from", "value"}, {"role", "content"}) else value


def unwrapped(value: Any) -> Any:
    if isinstance(value, dict):
        tables = [key for key in TABLE_KEYS if key in value]
        is_row = value.keys() & {"question", "problem", "prompt"}
        if len(tables) == 1 and not is_row and isinstance(rows := value[tables[0]], list):
            return rows if all(isinstance(row, dict) for row in rows) else value
    return value


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} repeats")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def read_csv(
    text: str, known: Collection[str], delimiters: str, notify: Notify
) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = text.split("\n")
    for number, whole in enumerate(lines, 1):  # before it is split into cells
        if len(whole) > MAX_ROW_SIZE:
            raise UserError(f"line {number}: {TOO_LARGE}")
    skipped, delimiter = find_header(lines, known, delimiters)
    body = (line + "\n" for line in itertools.islice(lines, skipped, None))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        keys = [column_key(name) for name in header]
        for index, name in enumerate(header):
            require(
                not name or name not in header[:index], f"line {line}: two columns are named {name}"
            )
        width = max(index for index, key in enumerate(keys) if key) + 1
        line = skipped + reader.line_num + 1
        for cells in reader:
            label, *others = [cell.strip() for cell in cells if cell.strip()] or [""]
            if TOTAL.fullmatch(label) and all(map(FIGURE.fullmatch, others)):
                notify(f"line {line} is left out, as a spreadsheet's total")
            elif label and [column_key(cell[:200]) for cell in cells] != keys:
                require(
                    len(cells) >= width and not "".join(cells[width:]).strip(),
                    f"line {line} has {len(cells)} cells, and the header {width}. Text with "
                    f"{delimiter!r} or a line break in it must stand in double quotes",
                )
                columns = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                require(sum(map(len, cells)) <= MAX_ROW_SIZE, f"line {line}: {TOO_LARGE}")
                yield Record(f"line {line}", columns, delimiter)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "limit" in str(error) else f"a quote is unclosed or stray ({error})"
        raise UserError(f"line {line}: {cause}") from None


def find_header(lines: list[str], known: Collection[str], delimiters: str) -> tuple[int, str]:
    """The header's line and delimiter. A title may lie above it, but never a row of the table."""

    def score(number: int, delimiter: str) -> tuple[int, int]:
        """The known names in a line, and its filled cells."""
        cells = csv.reader([lines[number][:10_000]], delimiter=delimiter, skipinitialspace=True)
        keys = [column_key(cell) for cell in next(cells, []) if cell.strip()]
        return len(set(keys).intersection(known)), len(keys)

    numbers = range(min(len(lines), MAX_TITLE_LINES + 1))
    best, delimiter = max(itertools.product(numbers, delimiters), key=lambda pair: score(*pair))
    names, width = score(best, delimiter)
    first = next(line for line in lines if line.strip())
    require(
        names,
        f"found no header with known columns, such as question and answer; the file begins "
        f"{first[:80]!r}. Add a header, or name yours with data.columns=[question=A,answer=B]",
    )
    # A row may hold more such names than its header, as "input,output,text" for three choices.
    least = max(width - 1, 2)  # cells of a line of the table. An index column has no name
    for number in range(best):
        own_names, own_width = score(number, delimiter)
        if own_names and own_width >= least:
            is_apart = score(best - 1, delimiter)[1] < least
            if own_names > 1 and not is_apart:
                return number, delimiter
            require(  # a title like "task,math" has one name, and two cells
                own_names == 1 and (own_width < width or (is_apart and width == 2)),
                f"line {number + 1} and line {best + 1} may each be the header: delete any title, "
                "or name your columns, as in data.columns=[question=A,answer=B]",
            )
    return best, delimiter
