import json

from hypothesis import given
from hypothesis import strategies as st

from tailrace.protocol.json_text import escape_line_breaks, replace_lone_surrogates

ESCAPES = ["\\ud83d", "\\uDBFF", "\\ude00", "\\uDC00", "\\ud7ff", "\\\\", "\\n", "ud83d", "é", "😀"]


@given(st.lists(st.sampled_from(ESCAPES), max_size=8))
def test_lone_surrogates_are_replaced_as_a_utf_16_decoder_would(pieces):
    data = f'"{"".join(pieces)}"'.encode()
    units = json.loads(data).encode("utf-16-le", "surrogatepass")
    replaced = replace_lone_surrogates(data)
    assert json.loads(replaced) == units.decode("utf-16-le", "replace")
    assert len(replaced) == len(data)


def test_bytes_that_are_not_utf_8_stay_for_the_parser_to_refuse():
    assert replace_lone_surrogates(b'"\xff\\ud83d"') == b'"\xff\\ud83d"'


def test_json_with_every_character_stays_on_one_line_and_means_the_same():
    text = "".join(map(chr, range(0xD800))) + "\\\u2028"
    line = escape_line_breaks(json.dumps(text, ensure_ascii=False).encode()).decode()
    assert line.splitlines() == [line]
    assert json.loads(line) == text
