"""Run code that was optimised for one processor on any other, and check its answers.

Numba's variables name the processor. Each module is optimised for it and passes through its code
generator, which edits the module, as it would there. What runs is a copy in which plain IR stands
for x86's intrinsics, assembled with nothing beyond AVX2.
"""

import re
import sys

from llvmlite import binding
from numba.core import codegen

# Each adds up groups of adjacent products. The first factor is unsigned if it is bytes.
PRODUCT_SUM = r"x86\.\w+\.(?:vpdpbusd|pmadd)[\w.]+"
DECLARATION = re.compile(
    rf"declare <(\d+) x i(\d+)> @llvm\.({PRODUCT_SUM})"
    r"\((<[^>]+>, )?<(\d+) x i(\d+)>, <[^>]+>\).*"
)


def in_plain_ir(declaration):
    lanes, bits, name, start, count, width = declaration.groups()
    result, factor = f"<{lanes} x i{bits}>", f"<{count} x i{width}>"
    wide, group = f"<{count} x i{bits}>", int(count) // int(lanes)
    lines = [
        f"define internal {result} @{name}({result + ' %start, ' if start else ''}"
        f"{factor} %a, {factor} %b) {{",
        f"%wide_a = {'zext' if width == '8' else 'sext'} {factor} %a to {wide}",
        f"%wide_b = sext {factor} %b to {wide}",
        f"%products = mul {wide} %wide_a, %wide_b",
    ]
    total = "%start" if start else "zeroinitializer"
    for k in range(group):
        picks = f"<{lanes} x i32> <{', '.join(f'i32 {i}' for i in range(k, int(count), group))}>"
        lines.append(f"%term{k} = shufflevector {wide} %products, {wide} poison, {picks}")
        lines.append(
            f"%sum{k} = call {result} @llvm.sadd.sat({result} {total}, {result} %term{k})"
            if bits == "16"
            else f"%sum{k} = add {result} {total}, %term{k}"
        )
        total = f"%sum{k}"
    return "\n".join([*lines, f"ret {result} {total}", "}"])


def emulate():
    binding.initialize_native_target()
    create_engine = binding.create_mcjit_compiler
    finalize = codegen.CPUCodeLibrary._finalize_final_module
    features = "+avx2" if binding.get_host_cpu_features().get("avx2") else ""
    host = binding.Target.from_default_triple().create_target_machine(
        features=features, opt=1, reloc="static", jit=True
    )
    binding.create_mcjit_compiler = lambda module, _, **options: create_engine(
        module, host, **options
    )

    def finalize_a_copy(library):
        module = library._final_module
        text = re.sub(rf"@llvm\.({PRODUCT_SUM})", r"@\1", DECLARATION.sub(in_plain_ir, str(module)))
        library.codegen._tm.emit_object(module)
        library._final_module = binding.parse_assembly(text)
        finalize(library)
        library._copy, library._final_module = library._final_module, module

    codegen.CPUCodeLibrary._finalize_final_module = finalize_a_copy


if __name__ == "__main__":
    emulate()
    from halfbyte.engine.soundness import examine

    examine(sys.argv[1])
