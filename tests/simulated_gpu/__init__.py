"""GPUs that are not there, on which torch's real CUDA build runs.

One library, built from native/, takes the place of all of NVIDIA's. Its device memory is the
host's, its kernels do nothing, and its NCCL talks through sockets. So the allocator, the streams,
`ProcessGroupNCCL`, Inductor and Triton are all real. After each real kernel, Python computes the
values on the CPU, in the same memory.

Outside a simulated process, `launch` starts one, with what `install` and `build` provide. Inside
it, startup/ has `operators` and `compiled` intercept the kernels, and `library` gives the counts.
"""
