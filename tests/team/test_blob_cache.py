import os

from oxteam.team.transfer.blob_store import BlobCache, digest_of


def test_the_blob_cache_keeps_to_its_bound_and_distrusts_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("OXTEAM_HOME", str(tmp_path))
    monkeypatch.setenv("OXTEAM_CACHE_GB", "0.0001")
    cache, blobs = BlobCache(), [os.urandom(4000) for _ in range(100)]
    for blob in blobs:
        cache.put(digest_of(blob), blob)
        assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= 100_000
    assert cache.get(digest_of(blobs[0])) is None and cache.get(digest_of(blobs[-1])) == blobs[-1]
    next(tmp_path.rglob(digest_of(blobs[-1]))).write_bytes(b"damaged")
    assert cache.get(digest_of(blobs[-1])) is None
