"""Which fold trains where: in this process, in a pool, on torchrun's ranks or on a Dask cluster."""
