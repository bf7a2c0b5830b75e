"""The sidecar, which takes jobs from a folder that it shares with another container."""
