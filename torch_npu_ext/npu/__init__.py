"""The Ascend routes, in eager and as GE nodes."""
