"""Runs and times finished artifacts, alone or beside their source framework."""
