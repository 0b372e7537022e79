"""Worker processes, local or on a Dask cluster. They never access the database."""
