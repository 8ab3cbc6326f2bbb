import codecs
import gzip
import io
import json
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.protocol.batchfile import BatchFileReader, custom_id, error_line
from tailrace.protocol.errors import RequestError

TEXT = st.text('{}[]",:\\\n\r\t a\u2028\x85\ufeffé😀', max_size=8)
CUTS = st.lists(st.integers(1, 40), min_size=1, max_size=5)


def request(name, content="Hi"):
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": content}]
    return {"custom_id": name, "body": {"messages": messages, "stop_token_ids": [1, 2]}}


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


REQUESTS = st.lists(st.builds(request, TEXT | st.integers(), TEXT), min_size=1, max_size=4)
THREE = [request("a"), request("b"), request("c")]
LAYOUTS = {
    "lines": lambda items: "\n".join(map(dumps, items)),
    "blank lines": lambda items: "".join(f"\n \t\n  {dumps(item)} \n" for item in items),
    "commas": lambda items: ",\n".join(map(dumps, items)),
    "joined files": lambda items: "".join(f"\ufeff{dumps(item)}" for item in items),
    "objects": lambda items: "\n".join(dumps(item, indent=2) for item in items),
    "flat objects": lambda items: "\n".join(dumps(item, indent=0) for item in items),
    "wrapped": lambda items: "\n".join(dumps(item, separators=(",\n", ":")) for item in items),
    "array": lambda items: dumps(items, indent="\t"),
    "array on one line": dumps,
    "array of lines": lambda items: "[\n" + ",\n".join(map(dumps, items)) + "\n]",
    "tight array": lambda items: "[" + ", ".join(dumps(item, indent=2) for item in items) + "]",
    "hanging braces": lambda items: LAYOUTS["tight array"](items).replace("\n}", "}"),
}


def read(data, cuts=(2**20,), **options):
    reader, file, lines = BatchFileReader(**options), io.BytesIO(data), []
    while file.tell() < len(data):
        for size in cuts:
            lines += reader.feed(file.read(size))
    return [*lines, *reader.close()]


def outline(lines):
    return [(line.number, None if line.error else custom_id(line.data)) for line in lines]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(
    items=REQUESTS,
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]),
    bom=st.sampled_from(["", "\ufeff"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    ending=st.sampled_from(["", "\n", "\n\n", "\n\x1a"]),
    cuts=CUTS,
)
def test_every_way_of_saving_gives_the_same_requests(
    layout, items, encoding, bom, newline, ending, cuts
):
    text = bom + (LAYOUTS[layout](items) + ending).replace("\n", newline)
    lines = read(text.encode(encoding), cuts)
    assert [json.loads(line.data) for line in lines] == items
    assert not any(line.error or b"\n" in line.data for line in lines)
    assert lines == read(LAYOUTS[layout](items).encode())


@given(st.data(), st.sampled_from(list(LAYOUTS.values())), CUTS, st.sampled_from([60, 10**6]))
def test_a_damaged_file_reads_the_same_in_any_chunks(data, layout, cuts, limit):
    text = bytearray(layout(THREE).encode())
    for place in data.draw(st.lists(st.integers(20, len(text)), max_size=8)):
        text[place : place + 1] = data.draw(TEXT).encode() + data.draw(st.binary(max_size=1))
    assert read(bytes(text), cuts, max_line=limit) == read(bytes(text), max_line=limit)


@pytest.mark.parametrize("place", range(3))
def test_a_line_that_is_cut_or_lacks_a_character_costs_only_itself(place):
    whole = dumps(THREE[place])
    cut = [whole[:end] for end in range(1, len(whole))]
    holed = [whole[:at] + whole[at + 1 :] for at in range(len(whole)) if whole[at] in '{}[]"']
    for broken in [*cut, *holed, whole + "}", whole + " # note", "null", "[1, 2]", "a,b"]:
        rows = [broken if index == place else dumps(item) for index, item in enumerate(THREE)]
        expected = [(index + 1, None if index == place else "abc"[index]) for index in range(3)]
        assert outline(read("\n".join(rows).encode())) == expected, broken


def test_broken_lines_in_a_row_each_get_an_error():
    rows = ['{"custom_id": "a", "body":', "oops", '{"custom_id": "b",', dumps(THREE[2])]
    assert outline(read("\n".join(rows).encode())) == [(1, None), (2, None), (3, None), (4, "c")]


@pytest.mark.parametrize(
    "layout", ["objects", "array", "tight array", "hanging braces", "array of lines"]
)
@pytest.mark.parametrize(
    ("old", "new"),
    [('"b",', '"b"'), ('"b"', '"b'), ('"body": {', 'body": {'), ("]", ""), ('"x"', "{")],
)
def test_a_broken_object_among_pretty_ones_costs_only_itself(layout, old, new):
    text = LAYOUTS[layout](THREE)
    start = text.index('"b"')
    lines = read((text[:start] + text[start:].replace(old, new, 1)).encode())
    first, second, third = outline(read(text.encode()))
    assert outline(lines) == [first, (second[0], None), third]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (dumps(request("b", "café")).encode("cp1252"), "save the file as UTF-8"),
        (dumps(request("b", "x" * 9000)).encode(), "longer than the limit of 8,000 bytes"),
        (b'{"custom_id": "b", "body": {', "it ends too soon"),
        (b'{"custom_id": "b", "body": True}', "invalid character (byte 27)"),
    ],
)
def test_an_error_names_its_cause_and_the_line_keeps_its_id(broken, cause):
    first, second = read(broken + b"\n" + dumps(THREE[2]).encode(), max_line=8000)
    assert cause in first.error
    assert custom_id(first.data) == "b"
    assert outline([second]) == [(2, "c")]


@pytest.mark.parametrize("comma", [",", ", ", " ,  "])
@pytest.mark.parametrize("first", ["custom_id", "method", "url", "body"])
@pytest.mark.parametrize(
    "bad",
    [request("b", float("nan")), request("b", "x" * 9000), None, 7, "text", [1]],
    ids=["NaN", "too long", "null", "number", "string", "array"],
)
def test_a_bad_request_in_an_array_on_one_line_costs_only_itself(bad, first, comma):
    items = [{first: ""} | THREE[0], bad, {first: ""} | THREE[2]]
    data = dumps(items, separators=(comma, ":")).encode()
    assert outline(read(data, [7], max_line=8000)) == [(1, "a"), (1, None), (1, "c")]


@pytest.mark.parametrize("layout", ["[{}, {}, {}]", "[\n{},{},\n{}]", "[{}, {} {}]", "{}{}{}"])
@pytest.mark.parametrize("first", ["custom_id", "body", "note"])
def test_a_request_on_the_line_of_a_broken_one_is_read_or_said_to_be_unread(layout, first):
    before, whole, after = (dumps({first: ""} | item) for item in THREE)
    start = 1 if "[" in layout else whole.index('"b"')  # Joined files have no other sign of a cut.
    cut = [whole[:end] for end in range(start, len(whole))]
    holed = [whole[:at] + whole[at + 1 :] for at in range(len(whole)) if whole[at] in '{}[]",:']
    for broken in [*cut, *holed]:
        lines = read(layout.format(before, broken, after).encode())
        sound = {custom_id(line.data) for line in lines if not line.error}
        errors = " ".join(line.error or "" for line in lines)
        assert sound >= {"a", "c"} or "may not have been read" in errors, broken


def test_a_request_that_a_broken_line_quotes_is_not_run():
    quoting = dumps(request("b", "QUOTE")).replace("QUOTE", dumps(THREE))
    assert outline(read(f"{dumps(THREE[0])}\n{quoting}".encode())) == [(1, "a"), (2, None)]


def test_deep_nesting_is_a_broken_line():
    deep = b'{"a":' + b"[" * 50_000 + b"]" * 50_000 + b"}\n"
    assert [line.error for line in read(deep + b"{}")] == ["nested too deeply", None]


def test_half_a_character_of_utf_16_costs_only_its_line():
    text = LAYOUTS["lines"]([request("a", "\ud83d"), request("b")])
    data = codecs.BOM_UTF16_LE + text.encode("utf-16-le", "surrogatepass")
    assert outline(read(data, [3])) == [(1, None), (2, "b")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_escape_for_half_an_emoji_is_read_as_the_replacement_character(layout):
    text = LAYOUTS[layout]([request("a\ufffd", "b\ufffd"), request("c")])
    lines = read(text.replace("\ufffd", "\\ud83d").encode())
    assert [json.loads(line.data) for line in lines] == [
        request("a\ufffd", "b\ufffd"),
        request("c"),
    ]


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("batch.jsonl", LAYOUTS["lines"](THREE))
    return file.getvalue()


OTHER_FORMATS = {
    "nothing": b"",
    "blank": codecs.BOM_UTF8 + b"\r\n \r\n",
    "empty array": b"[]",
    "CSV": b'custom_id,body\na,"{""n"": 1}"\n',
    "long CSV": ("id;prompt\n" + "1;Hi\n" * 5000).encode("utf-16"),
    "gzip": gzip.compress(LAYOUTS["lines"](THREE).encode(), mtime=0),
    "zip that stores its file as it is": zipped(),
    "Parquet": b'PAR1\x15\x04\n{"a": 1}',
    "PDF": b"%PDF-1.7\n%\xe2\xe3\n1 0 obj",
    "RTF": b"{\\rtf1\\ansi\n{\\fonttbl}}",
    "HTML": b"<!doctype html>\n<p>Not found",
    "array of strings": b'["Hi", "there"]',
    "text": b"Name a river.\nName a lake.",
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_gets_one_message_and_gives_no_line(name):
    with pytest.raises(RequestError, match="a batch file is uncompressed JSON Lines"):
        next(BatchFileReader().feed(OTHER_FORMATS[name], final=True))


def test_a_title_above_the_requests_is_one_broken_line():
    assert outline(read(b"Requests\n" + dumps(THREE[0]).encode())) == [(1, None), (2, "a")]


@pytest.mark.parametrize("line", [b'{"a":\n', b'{\n "a":\n', b'{"a": [\n'])
def test_lines_that_each_leave_an_object_open_each_get_an_error(line):
    lines = read(b"{}" + line * 5000 + b"oops\n" + dumps(THREE[2]).encode())
    assert len(lines) == 5000 * line.count(b"\n") + 3
    assert [custom_id(each.data) for each in lines if not each.error] == [None, "c"]


@pytest.mark.parametrize(
    ("start", "filling"),
    [(b'{"a": "', b"x"), (b"{\n", b" "), (b"[", b'{"a": "%s"},' % (b"x" * 4000)), (b"", b"\n")],
    ids=["string", "space", "array", "blank"],
)
def test_memory_does_not_grow_with_the_file(start, filling):
    reader, chunk = BatchFileReader(max_line=10_000), filling * (50_000 // len(filling))
    list(reader.feed(start))
    tracemalloc.start()
    for _ in range(100):
        list(reader.feed(chunk))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('"a\\u00e9"', "aé"),
        ("7", "7"),
        ("-1.50", "-1.50"),
        ("9" * 30, "9" * 30),
        ("null", None),
        ("true", None),
        ('["a"]', None),
        ('"\\ud800"', None),
    ],
)
def test_an_id_is_text(written, text):
    assert custom_id(b'{"body": {}, "custom_id": %s }' % written.encode()) == text


def test_an_id_inside_the_body_is_not_the_lines():
    assert custom_id(b'{"body": {"custom_id": "a"}}') is None


def test_an_error_line_is_one_line_of_batch_output():
    line = error_line('a"\n', "batch_expired", "Too late")
    assert b"\n" not in line
    assert json.loads(line) | {"id": None} == {
        "id": None,
        "custom_id": 'a"\n',
        "response": None,
        "error": {"code": "batch_expired", "message": "Too late"},
    }
