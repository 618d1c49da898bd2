// dlopen looks at its return address to learn whose RUNPATH and $ORIGIN apply. So the wrapper has
// to leave by a jump, which GCC has no way to promise.

    .text
    .globl dlopen
    .type dlopen, %function
dlopen:
    .cfi_startproc
#if defined(__x86_64__)
    endbr64
    push %rsi
    .cfi_adjust_cfa_offset 8
    call verbena_plan_dlopen
    pop %rsi
    .cfi_adjust_cfa_offset -8
    mov %rax, %rdi
    jmp *%rdx
#elif defined(__aarch64__)
    stp x1, x30, [sp, #-16]!
    .cfi_adjust_cfa_offset 16
    .cfi_offset x30, -8
    bl verbena_plan_dlopen
    mov x16, x1
    ldp x1, x30, [sp], #16
    .cfi_adjust_cfa_offset -16
    .cfi_restore x30
    br x16
#else
#error "dlopen needs a tail jump for this processor"
#endif
    .cfi_endproc
    .size dlopen, . - dlopen

    .section .note.GNU-stack, "", %progbits
