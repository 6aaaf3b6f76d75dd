import sys
import unicodedata

import pytest

from strata_core.text.terminal import printable
from strata_core.util.errors import InputError
from strata_core.util.files import read_text


def test_no_control_but_tab_and_newline_survives():
    shown = printable("".join(map(chr, range(sys.maxunicode + 1))))
    assert {letter for letter in shown if unicodedata.category(letter) in ("Cc", "Cs")} == {"\t", "\n"}


def test_text_is_kept_and_escapes_are_spelt_out():
    assert printable("é\t我 👩\u200d💻 \\n\r\n\x1b[2J\x9b\u202e") == "é\t我 👩\u200d💻 \\n\n\\x1b[2J\\x9b\\u202e"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks_and_line_ends(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\ufeffé\r\n🦙\rb\n".encode(encoding))
    assert read_text(tmp_path / "text") == "é\n🦙\nb\n"


@pytest.mark.parametrize("name", ["absent\n", ".", "nul\0"])
def test_unreadable_file_is_one_line(tmp_path, name):
    with pytest.raises(InputError, match="cannot read") as caught:
        read_text(tmp_path / name)
    assert str(caught.value).isprintable()
