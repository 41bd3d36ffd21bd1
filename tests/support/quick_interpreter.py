"""Quicker kernels in Triton's interpreter.

At each call of a device function, the interpreter searches all of `triton.language` for builtins to replace. What it
finds depends only on the function's module, so once for each module in a launch is enough.
"""

from triton.runtime import interpreter


def install():
    if not hasattr(interpreter, "_patch_lang"):  # a private name
        return
    patch_language, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **options):
        modules.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
