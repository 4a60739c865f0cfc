"""The AFD ops on CPU tensors, and their C++."""
