"""A worker's requests for the driver's files."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from oxteam.team.transfer.fetch import BlobFetcher, BlobServer, SharedFiles


@pytest.fixture
def files(tmp_path):
    for number in range(40):
        (tmp_path / str(number)).write_bytes(bytes([number]) * 1000)
    return SharedFiles(tmp_path / str(number) for number in range(40))


@pytest.fixture
def worker(monkeypatch):
    """One that shares no disk with the driver, and the names of its requests."""
    server, asked = BlobServer(), []
    file = BlobServer.file
    monkeypatch.setattr(BlobServer, "file", lambda self, path, their_stamp: file(self, path, None))
    with ThreadPoolExecutor(1) as driver:

        def ask(service, *arguments):
            asked.append(service)
            return driver.submit(getattr(server, service), *arguments)

        yield BlobFetcher(ask), asked


def test_files_that_are_fetched_ahead_share_their_requests(files, worker):
    fetcher, asked = worker
    for _ in range(2):
        fetcher.fetch_ahead(files.paths)
        assert [*map(fetcher.file, files.paths)] == [bytes([number]) * 1000 for number in range(40)]
    assert asked == ["files", "blobs"] * 2


def test_a_missing_file_does_not_spoil_its_neighbours(files, worker, tmp_path):
    (tmp_path / "3").unlink()
    worker[0].fetch_ahead(files.paths)
    assert worker[0].file(files.paths[4]) == b"\4" * 1000
    with pytest.raises(FileNotFoundError):
        worker[0].file(files.paths[3])
