import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.workspace import encoding
from fleetd.workspace.encoding import Decoded, decode, replacements
from fleetd.workspace.files.grep import Query, grep
from fleetd.workspace.files.reading import read
from fleetd.workspace.files.writing import edit, write
from fleetd.workspace.setup.scan import scan
from tests.support.folders import lay_out, refused

CODE = '#include "lib\\util.h"\r\nint main(void) { return 0; }\r\n'
JAPANESE = "ソースの一覧を表示する機能"
COMMENTS = [
    ("shift_jis", JAPANESE),
    ("cp932", "表示"),
    ("euc_jp", JAPANESE),
    ("gbk", "读取配置文件"),
    ("big5", "顯示來源檔案清單的功能"),
    ("euc_kr", "설정 파일을 읽는다"),
    ("cp1251", "Чтение файла настроек"),
    ("cp1250", "Načtení konfiguračního souboru, příliš žluťoučký"),
    ("cp1253", "Ανάγνωση αρχείου"),
    *(("cp1252", words) for words in ("café", "naïve", "Müller", "£10", "5 €", "25°C ± 1", "“done”", "© 2004 Acme")),
    ("utf-16-le", "no BOM"),
    ("utf-16-be", "no BOM"),
]


def found(ws, pattern):
    return grep(ws, Query(pattern))


def seen(ws):
    reading = read(ws, "f")
    return dict([reading.saw])


@pytest.mark.parametrize("lines_of_code", [1, 200])
@pytest.mark.parametrize(("codec", "comment"), COMMENTS)
def test_a_file_is_read_searched_edited_and_written_in_its_own_encoding(ws, codec, comment, lines_of_code):
    text, file = f"/* {comment} */\r\n" + CODE * lines_of_code, Path(ws.root, "f")
    file.write_bytes(text.encode(codec))
    assert read(ws, "f").text.startswith(f"1\t/* {comment} */\n2\t#include")
    assert found(ws, comment) == f"f:1:/* {comment} */"
    written = edit(ws, "f", "\\", "/", True, {})
    assert (written.old_text, written.new_text) == (text, text.replace("\\", "/"))
    assert file.read_bytes() == text.replace("\\", "/").encode(codec)
    write(ws, "f", f"// {comment}\n", seen(ws))
    assert file.read_bytes() == f"// {comment}\r\n".encode(codec)


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_bom_and_the_byte_order_stay(ws, codec):
    lay_out(ws.root, dict.fromkeys(("f", "AGENTS.md"), "\ufeff上 one\r\ntwo\r\n".encode(codec)))
    assert scan(ws).instructions[0].text == "上 one\ntwo"
    assert read(ws, "f", 2).text.startswith("2\ttwo")
    assert "f:1:上 one" in found(ws, "^上")
    edit(ws, "f", "one\ntwo", "🙂\n2", False, {})
    assert Path(ws.root, "f").read_bytes() == "\ufeff上 🙂\r\n2\r\n".encode(codec)
    write(ws, "f", "new\n", seen(ws))
    assert Path(ws.root, "f").read_bytes() == "\ufeffnew\r\n".encode(codec)


@pytest.mark.parametrize(
    ("odd", "codec", "shown"),
    [
        (JAPANESE.encode("cp932") + b"\x87\x9a\x81\xe6\xfa\x5b\xfb\xfc", "cp932", JAPANESE + "∵∵∵髙"),
        (b"caf\xe9 \x81 na\xefve \x80", "cp1252", "café \ufffd naïve €"),
        ("thé café ".encode() + b"\xff", "utf-8", "thé café \ufffd"),
    ],
)
def test_bytes_that_encoding_would_not_give_back_stay(ws, odd, codec, shown):
    file = Path(ws.root, "f")
    file.write_bytes(b"a = 1 # %b = 1\n%b\nb = 1\n" % (odd, odd))
    assert decode(file.read_bytes()).encoding == codec
    edit(ws, "f", "= 1", "= 2", True, {})
    edit(ws, "f", f"a = 2 # {shown}", f"a = 3 # {shown}", False, {})
    assert file.read_bytes() == b"a = 3 # %b = 2\n%b\nb = 2\n" % (odd, odd)
    write(ws, "f", f"first\n{shown}\nlast\n", seen(ws))
    assert file.read_bytes() == b"first\n%b\nlast\n" % odd


@settings(max_examples=200)
@given(st.lists(st.sampled_from([b"\\", b"a", b"\n", b"\x95\x5c", b"\x87\x9a", b"\x81\xe6", b"\xfa\x5b"])))
def test_only_the_characters_that_match_change(characters):
    data = b"".join(characters)
    before = Decoded(data.decode("cp932"), "cp932", data)
    after = before.replaced(list(replacements(before.text, "\\", "//")))
    assert after.data == b"".join(b"//" if character == b"\\" else character for character in characters)


@pytest.mark.parametrize(
    ("data", "new", "saying"),
    [
        (b"x = caf\xe9\n", "日本", "cp1252, which cannot hold '日'"),
        (f"x = {JAPANESE}\n".encode("cp932"), "¥", "cannot hold '¥'"),
        (f"x = {JAPANESE}\n".encode("cp932"), "£", "cannot hold '£'"),
        ("x = é".encode() + b"\xff\n", "\ufffd", "would be lost"),
    ],
)
def test_text_that_the_file_cannot_hold_is_refused(ws, data, new, saying):
    lay_out(ws.root, {"f": data})
    with refused(saying):
        edit(ws, "f", "x", new, False, {})
    with refused(saying):
        write(ws, "f", f"{new} y", seen(ws))
    assert Path(ws.root, "f").read_bytes() == data


@pytest.mark.parametrize("codec", ["utf-16", "shift_jis", "utf-8"])
def test_a_large_file_is_decoded_also_when_it_begins_with_ascii(ws, codec):
    lay_out(ws.root, {"f": (("x" * 999 + "\r\n") * 22_000 + f"{JAPANESE}\r\nend").encode(codec)})
    assert read(ws, "f", 22_001).text == f"22001\t{JAPANESE}\n22002\tend"
    assert found(ws, "機能$|end") == f"f:22001:{JAPANESE}\nf:22002:end"


def test_utf_8_and_usual_binaries_need_no_detection(monkeypatch):
    monkeypatch.delattr(encoding, "_detect")
    assert decode("é".encode()).encoding == decode(b"").encoding == "utf-8"
    for data in (Path("/bin/sh").read_bytes(), random.Random(1).randbytes(9000), bytes(100), b"\xff\xfe\1\0\0\0"):
        assert decode(data) is None


def test_a_table_of_small_numbers_is_not_utf_16():
    assert decode(b"\1\0\2\0" * 50) is None
