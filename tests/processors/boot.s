# A disk that Bochs boots: it enters 64-bit mode with AVX-512, loads the rest of itself, and calls `replay`.
        .section .boot, "ax"
        .code16
        cli
        xor     %ax, %ax
        mov     %ax, %ds
        mov     $2, %al
        out     %al, $0x92                      # address line 20
        movl    $0x2003, 0x1000                 # two levels of page tables lead to one page of 1 GiB
        movl    $0x83, 0x2000
        mov     $0x1000, %eax
        mov     %eax, %cr3
        mov     $0x40620, %eax                  # CR4: XSAVE, SSE and wide addresses
        mov     %eax, %cr4
        mov     $0xC0000080, %ecx               # EFER: long mode
        rdmsr
        or      $0x100, %eax
        wrmsr
        lgdt    segments
        mov     $0x80000013, %eax               # CR0: paging and protection
        mov     %eax, %cr0
        ljmp    $8, $long_mode

        .code64
long_mode:
        mov     $0x90000, %esp
        xor     %ecx, %ecx
        xor     %edx, %edx
        mov     $0xE7, %eax                     # XCR0: the registers of x87, SSE, AVX and AVX-512
        xsetbv
        push    $0x9FC0                         # MXCSR: subnormal numbers are zero, as on XLA's threads
        ldmxcsr (%rsp)
        pop     %rax

        mov     $disk_start, %edi
        mov     $1, %ebx
next_sector:
        mov     $0x1F2, %edx                    # ATA: a count of 1, four bytes of address, and the command to read
        mov     %rbx, %rax
        or      $0xE0000000, %eax
        bts     $37, %rax
        shl     $8, %rax
        inc     %rax
1:      out     %al, %dx
        shr     $8, %rax
        inc     %edx
        cmp     $0x1F8, %edx
        jne     1b
        dec     %edx
2:      in      %dx, %al
        test    $8, %al                         # data is ready
        jz      2b
        mov     $0x1F0, %edx
        mov     $256, %ecx
        rep insw
        inc     %ebx
        cmp     $disk_end, %edi
        jb      next_sector

        call    replay
        xchg    %bx, %bx                        # stops in Bochs's debugger

segments:
        .word   15                              # the first entry is never used, so it holds the table's size and place
        .long   segments
        .word   0
        .quad   0x00209A0000000000
        .org    510
        .word   0xAA55

        .text
        .globl  api, calloc, free, madvise, sched_yield, usleep
api:    .rept   32                              # every function of XLA's returns an error, so there is one thread
        .quad   fail
        .endr
free: madvise: sched_yield: usleep:
fail:   mov     $1, %eax
        ret
calloc: imul    %rsi, %rdi
        lea     63(%rdi), %rax
        and     $-64, %rax
        xadd    %rax, heap
        ret
        .data
heap:   .quad   disk_end + 512
