"""Windows, and the groups of ranks that reach them: by shared memory, Gloo or HCCL."""
