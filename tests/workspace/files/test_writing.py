import base64
import io
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.workspace.encoding import plain, replacements, spliced
from fleetd.workspace.files import images, writing
from fleetd.workspace.files.reading import read
from fleetd.workspace.files.writing import edit, write
from tests.support.folders import lay_out, refused


def seen(ws, path):
    reading = read(ws, path)
    return dict([reading.saw])


def encoded(picture, kind):
    picture.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def noise(width, height):
    return PIL.Image.frombytes("RGB", (width, height), random.Random(1).randbytes(width * height * 3))


@pytest.mark.parametrize("content", ["é\n\nb\n", "\ufeffé\r\n\r\nb\r\n", "é\n\r\nb"])
def test_a_file_reads_the_same_however_it_was_saved(ws, content):
    lay_out(ws.root, {"f": content})
    assert read(ws, "f").text == "1\té\n2\t\n3\tb"


@pytest.mark.parametrize("width", [1, 300])
def test_following_the_offsets_gives_every_line_once(ws, width):
    lines = [f"{n}" + "é" * width for n in range(4500)]
    lay_out(ws.root, {"f": "\n".join(lines)})
    got = []
    while len(got) < len(lines):
        text = read(ws, "f", len(got) + 1).text
        assert len(text) < 50_200
        got += [line.split("\t")[1] for line in text.split("\n") if not line.startswith("[")]
        assert (f"offset {len(got) + 1}." in text) == (len(got) < len(lines))
    assert got == lines
    with refused("has 4,500 lines"):
        read(ws, "f", 4501)


def test_a_huge_file_with_a_huge_line_is_read_in_little_memory(ws):
    lay_out(ws.root, {"f": b"x" * (30 << 20) + b"\nlast\n"})
    tracemalloc.start()
    first, second = read(ws, "f").text, read(ws, "f", 2).text
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "This line is cut" in first
    assert second == "2\tlast"
    assert peak < 8 << 20
    with refused("20 MiB"):
        edit(ws, "f", "last", "end", False, {})


def test_what_is_not_text_gets_a_helpful_answer(ws):
    lay_out(ws.root, {"d/caf\udce9": b"caf\xe9", "bin": b"\0\1", "wide": "hi".encode("utf-16"), "empty": ""})
    Path(ws.root, "link").symlink_to("d/caf\udce9")
    answers = {"d": "caf\\udce9", "bin": "binary", "wide": "utf-16", "empty": "empty", "link": "café"}
    for path, saying in answers.items():
        reading = read(ws, path)
        assert saying.encode() in (reading.text + reading.saw[0]).encode()
    with refused("does not exist"):
        read(ws, "missing")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_sound_image_is_sent_as_it_is_and_a_damaged_one_never(ws, kind):
    data = encoded(noise(64, 48), kind)
    lay_out(ws.root, {"misnamed.txt": data, "half": data[: len(data) // 2], "header": data[:14]})
    assert read(ws, "misnamed.txt").images[0] == (f"image/{kind.lower()}", base64.b64encode(data).decode())
    for path in ("half", "header"):
        with refused("damaged"):
            read(ws, path)


@pytest.mark.parametrize("size", [(9000, 10), (900, 900)])
def test_an_image_too_wide_or_heavy_for_the_api_is_shrunk(ws, size):
    lay_out(ws.root, {"f": encoded(noise(*size), "PNG")})
    sent = base64.b64decode(read(ws, "f").images[0][1])
    assert len(sent) <= images.SENT_BYTES
    assert max(PIL.Image.open(io.BytesIO(sent)).size) <= images.SENT_SIDE


def test_an_image_with_too_many_pixels_is_refused(ws):
    lay_out(ws.root, {"f": encoded(PIL.Image.new("1", (7000, 7000)), "PNG")})
    with refused("pixels"):
        read(ws, "f")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\ny", b"a\r\nx\r\ny\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"\xef\xbb\xbfa\r\n", "a", "é\nb", b"\xef\xbb\xbf\xc3\xa9\r\nb\r\n"),
        (b"a\nb\r\nc\nd\r\n", "b", "b\nx", b"a\nb\r\nx\r\nc\nd\r\n"),
        (b"a\nb\r\nc\nd\r\n", "a\nb\nc\n", "a\nnew\nb\nc\n", b"a\nnew\nb\r\nc\nd\r\n"),
        (b"caf\xe9 = 1\n", "1", "2", b"caf\xe9 = 2\n"),
    ],
)
def test_an_edit_applies_and_line_ends_bom_and_foreign_bytes_stay(ws, before, old, new, after):
    lay_out(ws.root, {"f": before})
    written = edit(ws, "f", old, new, False, seen(ws, "f"))
    assert Path(ws.root, "f").read_bytes() == after
    assert {written.path: written.stamp} == seen(ws, "f")


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a", "b", "\n", "\r\n"])), st.text("ab\n", min_size=1, max_size=3), st.text("ab\n"))
def test_replacing_in_mixed_line_ends_changes_only_the_text(parts, old, new):
    text = "".join(parts)
    assert plain(spliced(text, replacements(text, old, new))) == plain(text).replace(old, new)
    assert spliced(text, replacements(text, old, old)) == text


def test_an_edit_that_is_unclear_changes_nothing(ws):
    lay_out(ws.root, {"f": "\tx = 1\n\tx = 1\naaa"})
    for old, saying in (
        ("x = 1", "2 times"),
        ("aa", "2 times"),
        ("  x = 1", "whitespace"),
        ("y", "not in"),
        ("", "empty"),
    ):
        with refused(saying):
            edit(ws, "f", old, "z", False, {})
    assert edit(ws, "f", "x = 1", "y", True, {}).new_text == "\ty\n\ty\naaa"


def test_a_write_keeps_what_the_file_had_and_goes_through_a_link(ws):
    lay_out(ws.root, {"f": "\ufeffa\r\nb\nc\r\n"})
    path = Path(ws.root, "f")
    Path(ws.root, "link").symlink_to("f")
    path.chmod(0o751)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    os.chown(path, *owner)
    write(ws, "link", "a\nnew\nb\nc\n", seen(ws, "f"))
    assert path.read_bytes().decode() == "\ufeffa\r\nnew\r\nb\nc\r\n"
    assert (path.stat().st_mode & 0o777, path.stat().st_uid, path.stat().st_gid) == (0o751, *owner)
    assert Path(ws.root, "link").is_symlink()
    assert sorted(os.listdir(ws.root)) == ["f", "link"]


def test_a_new_file_gets_its_folders_and_an_unread_or_read_only_one_is_not_overwritten(ws):
    written = write(ws, "a/b/c", "x\n", {})
    assert (written.old_text, written.summary) == (None, "Created a/b/c (1 line).")
    with refused("not read it"):
        write(ws, "a/b/c", "y", {})
    os.chmod(written.path, 0o444)
    with refused("read-only"):
        write(ws, "a/b/c", "y", seen(ws, "a/b/c"))


def test_a_write_is_refused_when_a_person_changed_the_file_since_it_was_read(ws):
    lay_out(ws.root, {"f": "one two"})
    stamps, status = seen(ws, "f"), os.stat(f"{ws.root}/f")
    lay_out(ws.root, {"f": "one 2!!"})
    os.utime(f"{ws.root}/f", ns=(status.st_atime_ns, status.st_mtime_ns))
    for attempt in (lambda: write(ws, "f", "x", stamps), lambda: edit(ws, "f", "one", "1", False, stamps)):
        with refused("changed since"):
            attempt()
    assert Path(ws.root, "f").read_text() == "one 2!!"


def test_a_save_that_lands_in_the_middle_of_a_write_is_kept(ws, monkeypatch):
    lay_out(ws.root, {"f": "old"})
    fill = writing.fill
    monkeypatch.setattr(writing, "fill", lambda *a, **k: (fill(*a, **k), lay_out(ws.root, {"f": "the person's"})))
    with refused("changed since"):
        write(ws, "f", "the agent's", seen(ws, "f"))
    assert {path.name: path.read_text() for path in Path(ws.root).iterdir()} == {"f": "the person's"}


@pytest.mark.parametrize("exists", [True, False])
def test_of_agents_racing_on_one_file_exactly_one_wins(ws, exists):
    lay_out(ws.root, {"f": "start"} if exists else {})
    stamps = seen(ws, "f") if exists else {}
    with ThreadPoolExecutor(8) as threads:
        attempts = [threads.submit(write, ws, "f", f"agent {n}", stamps) for n in range(8)]
    assert [attempt.result().new_text for attempt in attempts if not attempt.exception()] == [
        Path(ws.root, "f").read_text()
    ]
