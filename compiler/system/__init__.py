"""What any program needs of the operating system and the network: files, signals, logs, threads, S3 and Dask."""
