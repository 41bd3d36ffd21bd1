"""Quick 16-bit and int8 products on any CPU.

Without AVX-512, torch multiplies these types in plain loops, which take 20 to 50 times as long as float32. So they are
widened, multiplied and rounded once, which is what a GPU does too.
"""

import warnings

import torch

# In float64, the rounded product of a row does not depend on how many rows there are. Convolutions need not promise it.
_WIDE_TYPES = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), torch.float64) | {"convolution": torch.float32}
_library = torch.library.Library("aten", "IMPL")


def _widened(original, wide):
    def kernel(keys, *args, **options):
        dtype = args[0].dtype
        if dtype not in (torch.bfloat16, torch.float16) or any(x.dtype != dtype for x in args if torch.is_tensor(x)):
            return original.call_boxed(keys, *args, **options)
        return original.call_boxed(keys, *(x.to(wide) if torch.is_tensor(x) else x for x in args), **options).to(dtype)

    return kernel


def install():
    """Only the kernels change: whatever records or compiles operators sees the same ones as before."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        for name, wide in _WIDE_TYPES.items():
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            _library.impl(name, _widened(original, wide), "CPU", with_keyset=True)
        _library.impl("_int_mm", lambda a, b: (a.double() @ b.double()).int(), "CPU")
