"""Finds a model's files in an archive, a folder, or the folder that a sidecar shares."""
