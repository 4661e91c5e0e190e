"""A Dask cluster on the team, for `team.client()`."""
