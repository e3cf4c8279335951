"""Makes Triton's interpreter several times faster."""

import functools


def patch_the_language_once_for_each_function():
    """The interpreter rewires triton.language at each launch, and again, needlessly, whenever a
    kernel calls a function."""
    from triton.runtime import interpreter

    rewire = functools.cache(interpreter._patch_lang)

    def call(function, *arguments, **named):
        rewire(function.fn)
        return function.rewrite()(*arguments, **named)

    interpreter.InterpretedFunction.__call__ = call
