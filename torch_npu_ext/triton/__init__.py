"""The generated Triton kernels. Triton itself is imported only when one of them is launched."""
