"""What surrounds a build: fetching its inputs, the cache, and storing its outputs."""
