"""The kernels around a convolution: the pixel pass, group-norm statistics, and the int8 convolution."""
