/* AVX-VNNI's dot product of bytes, as its encoding. Some systems pair a new compiler with an assembler that does not
 * know it: gcc 11 with binutils 2.35, for one. */
#pragma once

#if defined __AVX2__ && !defined __AVX512F__
__asm__(".macro ky_vpdpbusd with_sign, plain, total\n"
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
        ".ifc \\with_sign,%ymm\\n\n .set .Lky_rm, \\n\n .endif\n"
        ".ifc \\plain,%ymm\\n\n .set .Lky_vvvv, \\n\n .endif\n"
        ".ifc \\total,%ymm\\n\n .set .Lky_reg, \\n\n .endif\n"
        ".endr\n"
        ".byte 0xc4, 0xe2 - ((.Lky_reg & 8) << 4) - ((.Lky_rm & 8) << 2), 0x7d - (.Lky_vvvv << 3), 0x50\n"
        ".byte 0xc0 + ((.Lky_reg & 7) << 3) + (.Lky_rm & 7)\n"
        ".endm");
#endif
