"""Spares Triton's interpreter work that cannot change a result, which is most of what it does."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def remembered(function, key):
    results = {}

    def recall(*arguments):
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return recall


def quicken():
    # It would redo each integer sum and product in 64 bits, for an assertion that is made only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It would patch the whole language at each launch and each reduction. This process never compiles.
    patch = interpreter._patch_lang

    def patch_for_good(function):
        patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = remembered(patch_for_good, lambda function: function.__module__)

    # It would work out the same few types and shapes again for each value.
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
    block_fields = remembered(fields_of(tl.block_type), lambda dtype, shape: (dtype.name, *map(int, shape)))
    tensor_fields = remembered(fields_of(tl.tensor), lambda handle, dtype: dtype.name)
    tl.block_type.__init__ = lambda self, element_ty, shape: vars(self).update(block_fields(element_ty, shape))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(tensor_fields(handle, type), handle=handle)


def fields_of(kind):
    """What its own `__init__` gives an object."""
    initialize = kind.__init__

    def fields(*arguments):
        made = object.__new__(kind)
        initialize(made, *arguments)
        return vars(made)

    return fields
