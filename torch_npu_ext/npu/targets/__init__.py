"""What an Ascend route computes on: tensors in eager, or the nodes of a GE graph."""
