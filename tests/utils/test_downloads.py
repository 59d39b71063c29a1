import hashlib
import http.server
import io
import threading
import zipfile

import pytest

from rlseg.utils.downloads import Download
from rlseg.utils.errors import UserError


def build_archive(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as writer:
        for name in names:
            writer.writestr(name, f"contents of {name}")
    return file.getvalue()


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.request_count += 1
            self.send_response(self.server.status)
            self.send_header("Content-Length", str(len(self.server.body)))
            self.end_headers()
            self.wfile.write(self.server.body[: self.server.byte_limit])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = build_archive("repo/Set/a/1.txt", "repo/Set/2.txt", "repo/other")
        server.status = 200
        server.byte_limit = None
        server.request_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}/set.zip"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def list_files(directory):
    return sorted(
        p.relative_to(directory).as_posix()
        for p in directory.rglob("*")
        if p.is_file() and p.suffix != ".lock"
    )


def test_unpack_downloads_once_logs_the_terms_and_extracts_one_directory(server, tmp_path, caplog):
    checksum = "sha256:" + hashlib.sha256(server.body).hexdigest()[:8]
    for _ in range(2):
        Download(server.url, "set.zip", "research only", checksum).unpack("Set", tmp_path / "Set")
    assert list_files(tmp_path) == ["Set/2.txt", "Set/a/1.txt", "set.zip"]
    assert server.request_count == 1
    assert "research only" in caplog.text


@pytest.mark.parametrize(
    ("fault", "checksum"),
    [
        ({"byte_limit": 50}, None),
        ({"status": 404}, None),
        ({"body": b"<!DOCTYPE html>"}, None),
        ({}, "sha1:00"),
    ],
)
def test_a_failed_download_leaves_no_file_and_reports_the_target_path(
    server, tmp_path, fault, checksum
):
    vars(server).update(fault)
    with pytest.raises(UserError) as raised:
        Download(server.url, "set.zip", "", checksum).fetch(tmp_path)
    assert str(tmp_path / "set.zip") in str(raised.value)
    assert list_files(tmp_path) == []


def test_an_existing_archive_is_not_downloaded(server, tmp_path):
    (tmp_path / "set.zip").write_bytes(server.body)
    Download(server.url, "set.zip", "").unpack("Set", tmp_path / "Set")
    assert server.request_count == 0
    assert "Set/2.txt" in list_files(tmp_path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (build_archive("Set/1.txt", "Set/2.txt").replace(b"of Set/2", b"of Set/9"), "damaged"),
        (build_archive("Other/1.txt"), "has no directory Set"),
    ],
    ids=["damaged", "missing_directory"],
)
def test_a_failed_extraction_leaves_no_directory(server, tmp_path, body, message):
    server.body = body
    with pytest.raises(UserError, match=message):
        Download(server.url, "set.zip", "").unpack("Set", tmp_path / "Set")
    assert list_files(tmp_path) == ["set.zip"]


def test_extraction_stays_inside_the_destination(server, tmp_path):
    server.body = build_archive("Set/1.txt", "Set/../../../escaped.txt", "../escaped.txt")
    Download(server.url, "set.zip", "").unpack("Set", tmp_path / "a/b/Set")
    assert list_files(tmp_path) == ["a/b/Set/1.txt", "a/b/Set/escaped.txt", "a/b/set.zip"]
