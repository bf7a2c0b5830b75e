"""The packaging stage: the artifact's metadata and its archive."""
