"""Places work on Ray, caches it and records it."""
