"""One rank's part of a sharded call: which keys it needs, how they travel, and the merging."""
