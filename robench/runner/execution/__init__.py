"""Running jobs in local processes or on Dask, and keeping their results."""
