"""Puts artifacts behind an endpoint: `serve`, its capture buffer, and the export for Triton."""
