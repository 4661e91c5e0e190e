"""Machines as one team: membership, Dask workers and their executors, the links between them, and the job queue."""

INVITE_HOURS = 24.0
