"""Safe writes, the cache, and the digests that key it."""
