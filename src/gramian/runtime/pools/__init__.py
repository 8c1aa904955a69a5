"""Where batches of work run: processes on this machine, or a Dask cluster."""
