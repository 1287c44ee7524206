"""Sources, readers, the cache, the split and summaries."""
