"""Dask workers, the executor processes that they start, and the encrypted links between those."""

INVITE_HOURS = 24.0
