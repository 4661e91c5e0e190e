"""The Dask scheduler, its list of workers, and a driver's view of both."""
