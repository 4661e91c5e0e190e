"""The one tensor file, from torch and from NumPy."""

import os
import zlib

import numpy as np
import pytest
import torch
from safetensors import safe_open

from oxteam import UserError, storage


def test_tied_strided_and_bf16_tensors_come_back_as_they_were(tmp_path):
    tied = torch.arange(6.0, requires_grad=True).reshape(2, 3)
    tensors = {"a": tied, "b": tied, "strided": tied.T, "half": tied.bfloat16()}
    storage.write_tensors(tmp_path / "f", tensors, {"version": 1})
    found, header = storage.read_tensors(tmp_path / "f", 1)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert header == {"version": 1}
    with safe_open(tmp_path / "f", "numpy") as file:
        metadata = file.metadata()
    the_rest = (tmp_path / "f").read_bytes().replace(metadata["oxteam_crc32"].encode(), b"", 1)
    assert metadata == {"format": "pt", "oxteam": '{"version": 1}', "oxteam_crc32": f"{zlib.crc32(the_rest):08x}"}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes or size limits")
def test_arrays_can_be_private_and_survive_a_full_disk(tmp_path):
    import resource

    path, arrays = tmp_path / "f", {"strided": np.arange(6).reshape(2, 3).T}
    storage.write_tensors(path, arrays, {"version": 1}, "numpy", private=True)
    assert path.stat().st_mode & 0o777 == 0o600
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))  # far larger than pytest's own files
    try:
        with pytest.raises(UserError, match="the disk is full"):
            storage.write_tensors(path, {"large": np.zeros(1_000_000)}, {"version": 1}, "numpy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_equal(storage.read_tensors(path, 1, "numpy"), (arrays, {"version": 1}))
