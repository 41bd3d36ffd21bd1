"""The kernels that prepare attention's inputs."""
