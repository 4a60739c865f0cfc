"""The `cpp` route: C++ kernels that are generated for each program and built on first use."""
