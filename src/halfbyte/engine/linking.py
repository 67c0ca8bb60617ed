"""Compile the functions that only kernels call, so that each becomes machine code once.

Numba turns every function into machine code, and then links that same module into its callers and
optimises it again. But generating code edits the module, in ways that hold only if nothing follows:
CodeGenPrepare may turn the integer address `sums + offset` into a pointer `offset`, indexed by
`sums`. Inlined where the offset is 0, that indexes a null pointer, and LLVM deletes the code.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkedLibrary(JITCodeLibrary):
    def _finalize_final_module(self) -> None:
        """Give the code generator only the variables, and keep the functions for callers."""
        untouched = self._final_module.clone()  # type: ignore[has-type]
        for function in self._final_module.functions:  # type: ignore[has-type]
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = untouched


class _LinkedCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _LinkedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def helper(function: Callable[..., Any], inline: bool = True) -> Any:
    """Compile a function that only kernels call."""
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(
        function, forceinline=inline, error_model="numpy", pipeline_class=_LinkedCompiler, **bare
    )


def routine(function: Callable[..., Any]) -> Any:
    """Like `helper`, for a function too large to repeat at every call."""
    return helper(function, inline=False)
