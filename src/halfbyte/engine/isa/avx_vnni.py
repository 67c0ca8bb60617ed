"""AVX-VNNI: `vpdpbusd` in 16 registers of 256 bits. LLVM files it under AVX-512."""

from halfbyte.engine.isa.avx512_vnni import dot
from halfbyte.engine.isa.interface import InstructionSet

SET = InstructionSet("AVX-VNNI", ("avxvnni", "avx2"), lanes=8, rows=6, dot=dot)
