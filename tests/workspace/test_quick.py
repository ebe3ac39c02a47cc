import os

from fleetd.workspace.quick import MOST_BYTES, is_quick


def test_only_a_small_plain_file_on_the_given_device_is_read_on_the_loop(tmp_path):
    files = {"small": b"text", "large": b"x" * (MOST_BYTES + 1), "latin": b"caf\xe9", "image": b"\x89PNG\r\n\x1a\n"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    device = tmp_path.stat().st_dev
    slow = ["large", "latin", "image", "pipe", "missing", ".", "nul\0"]
    assert [name for name in slow if is_quick(f"{tmp_path}/{name}", device)] == []
    assert not is_quick(f"{tmp_path}/small", device + 1)
