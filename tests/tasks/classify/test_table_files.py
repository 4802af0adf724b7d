"""The forms in which people have their tables, each against the same table as a clean CSV file."""

import csv
import gzip
import io
import json
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import openpyxl
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from covey.errors import InputError
from covey.tabular.decoding import MAX_ROW_BYTES
from covey.tasks.classify.options import ClassifyOptions
from covey.tasks.classify.pool import Request
from covey.tasks.classify.sources import Source

HEADER = ["dose", "visits", "city", "outcome"]
ROWS = [[row / 4 - 3, row * 7 % 11, ["Oslo", "Zürich"][row % 2], ["ill", "well", "très"][row % 3]] for row in range(60)]


def text_of(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def repacked(content, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if "worksheets/" in name else old.read(name))
    return file.getvalue()


CLEAN, BARE = text_of([HEADER, *ROWS]), text_of(ROWS)
JSON_LINES = "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS)


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def read(write):
    """Gives a table's columns by name, with its labels as `y`, and the notices."""

    def read(content, name="table.csv", label="outcome", **options):
        request = Request(ClassifyOptions(**options), [], label)
        pool = Source.parse(write(content, name)).read(request)
        columns = {
            key: column.tolist() if isinstance(column, np.ndarray) else [column.values[at] for at in column.places]
            for key, column in pool.inputs.columns.items()
        }
        return columns | {"y": [pool.classes[label] for label in pool.labels]}, "\n".join(request.notices)

    return read


def expected(names=HEADER):
    doses, visits, cities, outcomes = map(list, zip(*ROWS, strict=True))
    return dict(zip([*names[:3], "y"], [doses, visits, [city.lower() for city in cities], outcomes], strict=True))


FORMS = {
    "t.data": CLEAN,
    "adult.test": CLEAN,
    "no-suffix": CLEAN,
    "t.CSV.GZ": gzip.compress(CLEAN.encode()),
    "wide.gz": gzip.compress(CLEAN.encode("utf-16")),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "no-mark.csv": CLEAN.encode("utf-16-be"),
    "aligned.txt": text_of([HEADER, *ROWS], "   ").replace("\n", "\n "),
    "numpy.txt": "# " + text_of([HEADER, *ROWS], " "),
    "r.txt": text_of([[f'"{name}"' for name in HEADER], *([f'"{n}"', *row] for n, row in enumerate(ROWS, 1))], " "),
    "last-comma.csv": text_of([HEADER, *([*row, ""] for row in ROWS)]),
    "t.jsonl": JSON_LINES,
    "t.ndjson.gz": gzip.compress(JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "t.xlsx": workbook(data=[HEADER, *ROWS]),
    "margins.xlsx": workbook(data=[[], [None, "Trial 7"], [], *([None, *row] for row in [HEADER, *ROWS])]),
    "second.xlsx": workbook(about=[["Notes", "by"], ["none", "me"]], data=[HEADER, *ROWS]),
    "noted.xlsx": workbook(data=[HEADER, [*ROWS[0], None, None, None, None, None, "check this"], *ROWS[1:]]),
    "too-few-stated.xlsx": repacked(workbook(data=[HEADER, *ROWS]), lambda xml: xml.replace(b"A1:D61", b"A1:B2")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_table(read, name):
    assert read(FORMS[name], name)[0] == expected()


def test_a_clean_table_gives_no_notice(read):
    assert read(CLEAN) == read(FORMS["t.xlsx"], "t.xlsx") == read(JSON_LINES, "t.jsonl") == (expected(), "")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("rows", [0, 2, 20_000])
@pytest.mark.parametrize("word", ["é", "°C", "5 €", "Ñu", "Åß"])
def test_a_lone_accent_at_the_very_end_is_read_rightly(read, encoding, rows, word):
    text = "x,outcome\n" + "1,no\n" * rows + f"2,{word}"
    assert read(text.encode(encoding))[0]["y"][-1] == word


def test_json_keys_may_be_nested_missing_or_in_any_order(read):
    lines = [{"x": [1, 2.5], "at": {"ward": "A"}, "outcome": True}, {"outcome": False, "late": 7, "x": [None, "3"]}]
    found, _ = read("\n".join(map(json.dumps, lines)), "t.jsonl")
    np.testing.assert_equal(
        found, {"x.1": [1, np.nan], "x.2": [2.5, 3], "at.ward": ["a", ""], "late": [np.nan, 7], "y": ["True", "False"]}
    )


@pytest.mark.parametrize("name", ["t.xlsx", "t.jsonl"])
def test_stored_numbers_keep_their_value_under_a_decimal_comma(read, name):
    assert read(FORMS[name], name, decimal=",")[0] == expected()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.data", BARE),
        ("t.data", BARE.replace(",", ", ")),
        ("t.csv", BARE.replace(",", ";").replace(".", ",")),
        ("t.txt", text_of(ROWS, " ")),
        ("t.txt", text_of(ROWS, " ").replace(".", ",")),
        ("t.txt", "".join(f'{dose}   {visits}\t"{city}" {outcome}\n' for dose, visits, city, outcome in ROWS)),
        ("t.test", "|a title\n" + BARE),
        ("t.xlsx", workbook(data=ROWS)),
    ],
    ids=range(8),
)
def test_without_a_header_columns_are_numbered_and_every_row_is_read(read, name, content):
    found, notices = read(content, name, label="4")
    assert found == expected("123")
    assert "has no header, so its columns are numbered from 1 to 4" in notices


@pytest.mark.parametrize(
    "first",
    [[3, 3, 3], [1, 2, 3], ["?", "", 1], [999, -999, 1], [1, 1, "rare"]],
    ids=["the label's number", "counting up", "mostly empty", "outliers", "a rare class"],
)
def test_an_odd_first_row_is_still_data(read, first):
    rows = [first, *([row % 5, row % 7, "ab"[row % 2] if "rare" in first else row % 4] for row in range(40))]
    assert read(text_of(rows), label="3")[0]["y"] == [str(row[2]) for row in rows]


@pytest.mark.parametrize("separator", [", ", ";", " ", "\t"])
def test_a_table_of_numbers_alone_shows_its_separator(read, separator):
    half = "0.5" if "," in separator else "0,5"
    assert read(text_of([[7, 1, half], [9, 0, 2]], separator), label="2")[0] == {
        "1": [7, 9],
        "3": [0.5, 2],
        "y": ["1", "0"],
    }


def test_a_table_of_words_alone_shows_whether_it_has_a_header(read):
    rows = [row[2:] for row in ROWS]
    assert read(text_of(rows), label="2")[0] == {"1": expected()["city"], "y": expected()["y"]}
    assert read(text_of([HEADER[2:], *rows]), label="2")[0] == {"city": expected()["city"], "y": expected()["y"]}


@pytest.mark.parametrize(
    ("header", "label"),
    [(HEADER, "4"), (["0", "1", "2", "3"], "3"), (["1", "2", "3", "4"], "4"), (["2020", "2021", "at", "2022"], "2022")],
)
def test_a_header_is_found_when_the_label_is_a_number(read, header, label):
    found, notices = read(text_of([header, *ROWS]), label=label)
    assert found == expected(header)
    assert "for its header" in notices


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("0", "no column '0' for --label; it has no header, so its columns are 1 to 4"),
        ("7", "no column '7' for --label; it has no header"),
        ("outcome", "no column 'outcome' for --label; it has no header"),
        ("très", "line 3: it holds 'très', but line 2 above it is a row of data"),
        ("ill", "line 1: it holds 'ill', but is a row of data"),
    ],
)
def test_a_value_given_as_the_label_makes_no_header(read, label, message):
    with pytest.raises(InputError, match=message):
        read(BARE, label=label)


@pytest.mark.parametrize("label", [1, 2, 4])
def test_new_data_without_a_header_may_lack_the_label(load, write, tmp_path, label):
    def with_labels(rows):
        return text_of([*row[: label - 1], row[3], *row[label - 1 : 3]] for row in rows)

    write(with_labels(ROWS[:30]), "site.0.data"), write(with_labels(ROWS[30:]), "site.1.data")
    task = load(tmp_path / "site.{node}.data", label=str(label)).task
    inputs, targets = task.read(write(with_labels(ROWS))).tensors
    assert [task.encoding["classes"][target] for target in targets] == expected()["y"]
    assert torch.equal(task.inputs(write(with_labels(ROWS))), inputs)
    assert torch.equal(task.inputs(write(with_labels([HEADER, *ROWS]))), inputs)
    assert torch.equal(task.inputs(write(text_of(row[:3] for row in ROWS))), inputs)
    assert torch.equal(task.inputs(write(text_of([ROWS[0][:3]]))), inputs[:1])


def test_an_unknown_category_is_all_zeros_with_a_notice(load, write):
    task = load(write(CLEAN), label="outcome").task
    new = write(text_of([HEADER, [0, 1, "Lima", "ill"], [0, 1, "Oslo", "ill"]]), "new.csv")
    assert task.inputs(new)[:, 2:].tolist() == task.read(new).tensors[0][:, 2:].tolist() == [[0, 0], [1, 0]]
    assert "1 cell in 'city' with a category that the run does not know" in task.notices[-1]


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("t.csv", "Trial 7\nMade,today\n\n" + CLEAN, "2 lines above the header: 'Trial 7', 'Made,today'"),
        ("t.csv", "given,,seen,\n" + CLEAN, "1 line above the header: 'given,seen'"),
        ("t.csv", CLEAN.replace("\n0.0", "\n# new scales\n0.0") + "// end", "2 comments: '# new scales', '// end'"),
        ("t.txt", CLEAN.replace(",", " ").replace("\n0.0", "\n# a b c\n0.0"), "1 comment: '# a b c'"),
        ("t.csv", CLEAN + "\nSource: us,,,\n", "1 row without a label (line 63)"),
        ("t.xlsx", workbook(data=[HEADER, *ROWS, [], ["Source: us"]]), "1 row without a label (line 63)"),
        ("t.xlsx", FORMS["second.xlsx"], "read the sheet 'data', and not 'about'"),
        ("t.xlsx", FORMS["noted.xlsx"], "left out 1 column without a name"),
    ],
    ids=range(8),
)
def test_whatever_is_passed_over_is_named(read, name, content, notice):
    found, notices = read(content, name)
    assert found == expected()
    assert notice in notices


@pytest.mark.parametrize("ignore", ["", "note"])
def test_a_note_of_several_lines_with_commas_is_one_cell(read, ignore):
    note = '"Well, tired, pale, thin, sad,\nbut eats, sleeps, walks"'
    found, _ = read(text_of([["note", *HEADER], *([note, *row] for row in ROWS)]), ignore=ignore)
    assert found["y"] == expected()["y"]


FAULTS = [
    ("t.csv", CLEAN + "Source: us\n", "line 62: has 1 cell, but the header on line 1 has 4"),
    ("t.txt", CLEAN.replace(",", " ") + "1 2 New York ill\n", "line 62: has 5 cells"),
    ("t.csv", CLEAN + CLEAN, "line 62.* repeats the header"),
    ("t.csv", CLEAN.replace("\n", ",note\n").replace("ill,note", 'ill,"5 tall', 1), "line 2.* takes in the rows"),
    ("t.csv", CLEAN.replace("Oslo", '"Oslo', 1).replace("Oslo,très", 'Oslo",très', 1), "line 2.* takes in the rows"),
    ("t.csv", b"\x89PNG\r\n\x1a\n" + bytes(100), "is not text"),
    ("t.csv", CLEAN.encode() + b"0,0,Oslo,ill\n" * 20_000 + b"0,0,\xe9,ill\n", r"from line \d+ on, it is not text"),
    ("t.csv.gz", gzip.compress(CLEAN.encode())[:-30], "cannot be unpacked"),
    ("t.csv.gz", CLEAN, "cannot be unpacked as gzip"),
    ("t.xlsx", CLEAN, "cannot be read as an Excel workbook"),
    ("t.xlsx", repacked(FORMS["t.xlsx"], lambda xml: xml[:2000]), "as an Excel workbook"),
    ("t.xlsx", workbook(data=[]), "is empty"),
    ("t.xlsx", workbook(data=[HEADER, *ROWS, ["high", *ROWS[0][1:]]]), "line 62, column 'dose': 'high'"),
    ("t.xls", "", "save it as .xlsx or CSV"),
    ("t.jsonl", JSON_LINES + '{"dose": \n', "line 61, column .*not valid JSON"),
    ("t.jsonl", JSON_LINES + "[1]\n", "line 61: is not an object"),
    ("t.jsonl", '{"a":' * 40 + "1" + "}" * 40, "line 1: it is nested over 32"),
    ("t.jsonl", "[" * 100_000, "line 1: it is nested"),
    ("t.jsonl", json.dumps({"x": [0] * 100_001}), "limit of 100,000 columns"),
    ("t.jsonl", "".join(f'{{"k{n}": 1}}\n' for n in range(5000)), "under 1% hold anything"),
    ("t.csv", "outcome" + ",x" * 100_000, "line 1: has 100,001 columns"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_faulty_file_is_refused_with_its_name_and_place(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name, ignore="note")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", lambda: CLEAN.encode() + b"9" * 2 * MAX_ROW_BYTES, "line 62: the row is longer than .* 16 MiB"),
        ("t.csv.gz", lambda: gzip.compress(b"0,0\n" * 2**18) * 4096, "unpacks to over 64 MiB"),
        ("t.xlsx", lambda: repacked(FORMS["t.xlsx"], lambda xml: xml + b" " * 2**26), "unpacks to over 64 MiB"),
    ],
    ids=["an endless row", "4 GiB as gzip", "a zip bomb"],
)
def test_a_file_past_a_limit_is_refused_before_it_is_held_in_memory(read, name, content, message):
    read(FORMS["t.xlsx"], "imports.xlsx")
    content = content()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(content, name)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "message"), [("t.csv.gz", "its text"), ("t.parquet", "its 60 rows of 4 columns")])
def test_a_table_that_memory_cannot_hold_is_refused_unread(read, monkeypatch, name, message):
    packed = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(CLEAN.encode())), packed)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(InputError, match=f"{name}: {message} would take .* keep fewer rows"):
        read(packed.getvalue() if name == "t.parquet" else gzip.compress(CLEAN.encode()), name)


def with_doses(spell):
    file = io.StringIO()
    csv.writer(file).writerows([HEADER, *([spell(number, row[0]), *row[1:]] for number, row in enumerate(ROWS))])
    return file.getvalue()


@pytest.mark.parametrize(
    ("form", "unit"),
    [("{} kg", "kg"), ("{}kg", "kg"), ("{}%", "%"), ("${}", "$"), ("{}\xa0€", "€"), ("{} mg/dL", "mg/dL")],
)
@pytest.mark.parametrize("mark", ".,")
def test_numbers_with_one_unit_are_read(read, form, unit, mark):
    found, notices = read(with_doses(lambda _, dose: form.format(dose).replace(".", mark)))
    assert found == expected()
    assert f"column 'dose' is read as numbers in {unit!r}" in notices


def test_a_unit_goes_with_thousands_signs_plurals_and_gaps(read):
    cells = ['"$1,200.50"', "-$3", "n/a", "7"]
    found, notices = read(
        text_of([["cost", "stay", "outcome"], *zip(cells, ["1 day", "2 Days"] * 2, "abab", strict=True)])
    )
    np.testing.assert_equal(found, {"cost": [1200.5, -3, np.nan, 7], "stay": [1, 2, 1, 2], "y": list("abab")})
    assert "in '$', and so are its 1 number without a unit" in notices


def test_a_workbook_s_percentages_read_as_they_are_shown(read):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(data=[["rate", "outcome"], [0.07, "a"]]))), io.BytesIO()
    book.active["A2"].number_format = "0%"
    book.save(file)
    assert read(file.getvalue(), "t.xlsx")[0] == read("rate,outcome\n7%,a\n")[0] == {"rate": [7], "y": ["a"]}


def test_mixed_units_are_named_and_never_read_as_one(read, load, write):
    mixed = with_doses(lambda number, dose: f"{dose} {'lb' if number == 5 else 'kg'}")
    found, notices = read(mixed)
    assert found["dose"][5] == "-1.75 lb"
    assert "mixed units ('kg', 'lb'; the first 'lb' is on line 7)" in notices
    with pytest.raises(InputError, match=r"line 7, column 'dose': '-1.75 lb' is not in 'kg'"):
        load(write(CLEAN), label="outcome").task.read(write(mixed))
    with pytest.raises(InputError, match=r"line 2, column 'dose': '0.5' may be a share or a percentage"):
        read(with_doses(lambda number, dose: f"{dose}%" if number else "0.5"))


@pytest.mark.parametrize("values", [["3G", "4G"], ["1st", "2nd"], ["18-25", "65+"], ["12B", "14B"]])
def test_names_that_start_with_a_digit_stay_categories(read, values):
    found, notices = read(with_doses(lambda number, _: values[number % 2]))
    assert (found["dose"][:2], notices) == ([value.lower() for value in values], "")


def test_sites_and_new_data_must_use_one_unit(load, write, tmp_path):
    kilos, pounds = (with_doses(lambda _, dose, unit=unit: f"{dose} {unit}") for unit in ("kg", "lb"))
    task = load(write(kilos, "0.csv"), label="outcome").task
    assert torch.equal(task.inputs(write(kilos.replace("kg", "KG"))), task.inputs(write(CLEAN)))
    with pytest.raises(InputError, match="column 'dose': is in 'lb', but the run knows it in 'kg'"):
        task.inputs(write(pounds, "1.csv"))
    with pytest.raises(InputError, match="'dose' is in 'kg' at node 0 and in 'lb' at node 1"):
        load(tmp_path / "{node}.csv", label="outcome")


def test_new_data_without_a_header_is_matched_by_the_width_of_the_run_s_table(load, write):
    rows = [[row[3], *row[:2], f"note {number}"] for number, row in enumerate(ROWS)]
    task = load(write(text_of(rows)), label="1").task
    assert torch.equal(task.inputs(write(text_of(row[1:] for row in rows))), task.inputs(write(text_of(rows))))
    with pytest.raises(InputError, match="has 5 columns, but the run's table had 4"):
        task.inputs(write(text_of([7, *row] for row in rows)))


def column_of(cells):
    return text_of([["crp", "outcome"], *([f'"{cell}"', number % 2] for number, cell in enumerate(cells))])


MEASURED = {
    "not done": ["not done", "not done", *range(40), *["not done"] * 50],
    "<15": ["<15", *[*range(15, 60)] * 12, *["<15"] * 900, ">200", "NA"],
    "pending": ["pending", *["none taken"] * 200, 0.83, 1.12, 0.97, 1.4, 2.05, 0.66],
    "refused": [*["refused"] * 60, *(f"{kilos} kg" for kilos in range(60, 90))],
    "absent": [*["absent"] * 500, *(f"{number},5" for number in range(300))],
}


@pytest.mark.parametrize("word", MEASURED)
def test_measurements_among_mostly_one_word_are_not_lost(read, word):
    with pytest.raises(InputError, match=f"line 2, column 'crp': '{word}' is not a number.*classify.categorical"):
        read(column_of(MEASURED[word]))
    assert read(column_of(MEASURED[word]), categorical="crp")[0]["crp"][0] == word


@pytest.mark.parametrize(
    "cells",
    [
        [1, 2, 3, "4a", *["unknown"] * 5],
        [*range(1, 16), *["outpatient"] * 20] * 10,
        [0.5, 1.5, 2.5, *["placebo"] * 4] * 3,
        [*range(30), *(f"v{number}" for number in range(40))],
    ],
)
def test_categories_may_be_partly_numbers(read, cells):
    assert read(column_of(cells)) == ({"crp": [*map(str, cells)], "y": [str(n % 2) for n in range(len(cells))]}, "")


@pytest.mark.parametrize("encoding", [{}, {"columns": [{"name": "crp", "values": ["not done"]}]}])
def test_a_run_of_the_first_release_reads_the_rows_and_categories_that_it_had(write, encoding):
    text = column_of([*MEASURED["not done"], "#REF!"]).replace("\n", "\n---,---\n", 1) + "7,-9999\n"
    pool = Source.parse(write(text)).read(Request(ClassifyOptions(), [], "outcome", None, encoding, reads_units=False))
    assert {"---", "not done", "39", "#ref!"} < set(pool.inputs.columns["crp"].values)
    assert set(pool.classes) == {"---", "-9999", "0", "1"}


def labelled(*labels):
    return text_of([["dose", "outcome"], *enumerate(labels * 2)])


@pytest.mark.parametrize("code", ["-9999", "-99.0", "99999"])
def test_a_code_among_numbered_classes_is_no_label(read, code):
    found, notices = read(labelled(0, 1, code))
    assert found == {"dose": [0, 1, 3, 4], "y": ["0", "1", "0", "1"]}
    assert "2 rows without a label (lines 4, 7)" in notices
    assert f"'{float(code):.0f}' is taken for no label" in notices
    assert len(read(labelled(0, 1, code), classes=["0", "1", f"{float(code):.0f}"])[0]["y"]) == 6


@pytest.mark.parametrize("labels", [(1, 2, 99), (0, 1, -9), (1, 2, 888), (0, 1, 5000), ("ill", "well", -9999)])
def test_a_label_that_may_be_a_code_is_named(read, labels):
    found, notices = read(labelled(*labels))
    assert found["y"] == [*map(str, labels * 2)]
    assert f"'{labels[-1]}' is taken as a class" in notices


@pytest.mark.parametrize("labels", [(-1, 0, 1), (0, 255), (250, 401, 999), (1, 10, 100), (97, 98, 99), (-9, -3, 3)])
def test_ordinary_numbered_classes_give_no_notice(read, labels):
    assert read(labelled(*labels))[1] == ""


@pytest.mark.parametrize("mark", ["\\N", "#DIV/0!", "#VALUE!", "<NA>", "#WERT!"])
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_null_or_a_spreadsheet_s_error_is_an_empty_cell(read, mark, name):
    rows = [HEADER, [mark, 1, mark, "ill"], [1, 1, "Oslo", mark], *ROWS]
    found, notices = read(text_of(rows) if name == "t.csv" else workbook(data=rows), name)
    assert np.isnan(found["dose"][0])
    assert found["city"][0] == ""
    assert {key: column[1:] for key, column in found.items()} == expected()
    assert "2 empty cells" in notices
    assert "1 row without a label (line 3)" in notices


DASHES = ["-" * len(name) for name in HEADER]
PRINTED = {
    "sqlcmd": text_of([HEADER, DASHES, *ROWS]) + "\n(60 rows affected)\n",
    "sqlcmd, aligned": text_of([HEADER, DASHES, *ROWS], "   ") + "\n(60 row(s) affected)\n",
    "psql": text_of([HEADER, ["-+-".join(DASHES)], *ROWS], " | ") + "(60 rows)\n",
}


@pytest.mark.parametrize("client", PRINTED)
@pytest.mark.parametrize("label", ["outcome", "4"])
def test_a_database_client_s_underline_and_count_are_passed_over(read, client, label):
    found, notices = read(PRINTED[client], label=label)
    assert found == expected()
    assert "line 2, which underlines the header" in notices
    assert "1 comment: '(60 row" in notices


@pytest.mark.parametrize(
    "first",
    [
        [["variable", "meaning"], *([name, f"the {name}"] for name in HEADER)],
        [["outcome", "dose"], ["ill", 4.1], ["well", 4.4]],
        [HEADER, *ROWS[:3]],
    ],
    ids=["codebook", "summary", "example"],
)
@pytest.mark.parametrize("label", ["outcome", "4"])
def test_the_sheet_with_the_data_is_read_and_errors_name_it(read, first, label):
    assert (
        read(workbook(first=first, data=[HEADER, *ROWS], more=[HEADER, *ROWS * 2][:90]), "t.xlsx", label)[0]
        == expected()
    )
    with pytest.raises(InputError, match=r"t.xlsx: sheet 'data', line 62, column 'dose': 'high'"):
        read(workbook(first=first, data=[HEADER, *ROWS, ["high", *ROWS[0][1:]]]), "t.xlsx", label)
    with pytest.raises(InputError, match=r"t.xlsx: sheet 'data': line 2: it holds 'ill'"):
        read(workbook(first=first, data=[HEADER, *ROWS]), "t.xlsx", "ill")
