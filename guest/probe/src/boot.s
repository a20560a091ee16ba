# All of the probe that runs in ring 0, and its page tables. Some hosts emulate ring 0, at
# microseconds an instruction, so the way from one request to the next is only a handful of them.

.set USER_DATA, 0x18 | 3
.set USER_CODE, 0x20 | 3
.set TASK, 0x28
.set FRAME, 40                          # what the CPU pushes on entering ring 0

.text
.globl _start
_start:
    lea rsp, [rip + kernel_stack]
    lea rax, [rip + top_table]
    mov cr3, rax
    lgdt [rip + gdt_pointer]
    lidt [rip + idt_pointer]
    lea rax, [rip + task_state]
    mov [rip + gdt + TASK + 2], ax
    shr eax, 16
    mov [rip + gdt + TASK + 4], al
    mov ax, TASK
    ltr ax

    mov rax, cr0
    and eax, ~0x6000000c                # caches on, and a real FPU
    or eax, 0x22
    mov cr0, rax
    mov rdi, rsi
    mov eax, 1
    cpuid
    mov r8, cr4
    or r8, 0x600                        # SSE
    mov cr4, r8
    xor esi, esi
    bt ecx, 28                          # AVX
    jnc 1f
    bts r8, 18                          # XSAVE
    mov cr4, r8
    xor ecx, ecx
    xor edx, edx
    mov eax, 7
    xsetbv
    inc esi
1:
    push USER_DATA
    lea rax, [rip + user_stack - 8]
    push rax
    push 0x3002                         # interrupts off; IOPL 3, as QEMU 7 ignores a restored bitmap
    push USER_CODE
    lea rax, [rip + {main}]
    push rax
    iretq                               # to main(boot_params, has_avx)

# Ring 3 comes in by int3, the one software interrupt that software KVM delivers. rsi: the gate.
.globl breakpoint
breakpoint:
    jmp rsi

# Interrupts are on here and nowhere else, so none is lost between looking for work and halting.
# rdi: the local APIC's end-of-interrupt register.
.globl gate_halt, gate_serial, gate_wake
gate_halt:
    sti
1:  hlt
    jmp 1b
gate_serial:
    mov byte ptr [rip + {serial_rang}], 1
gate_wake:
    mov dword ptr [rdi], 0
    lea rsp, [rip + kernel_stack - FRAME]
    iretq                               # straight to the caller of gate_halt

.globl gate_invlpg, gate_wrmsr
gate_invlpg:
    invlpg [rdi]
    iretq
gate_wrmsr:
    wrmsr
    iretq

# What the compiler expects of a C library.
.globl memcpy, memmove, memset, memcmp, bcmp, rust_eh_personality
memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy
1:  mov al, [rsi + rdx - 1]
    mov [rdi + rdx - 1], al
    dec rdx
    jnz 1b
    mov rax, rdi
    ret
memcpy:
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret
memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret
memcmp:
bcmp:
    xor eax, eax
    mov rcx, rdx
    repe cmpsb
    seta al
    sbb eax, 0
    ret
rust_eh_personality:
    ud2

.section .data.boot, "aw"
# Everything is open to ring 3, and already accessed and dirty: the CPU never writes to a table.
.set TABLE, 0x27
.set LARGE_PAGE, 0xe7
.set UNCACHED, 0x18
.balign 4096
top_table:
    .quad gibibytes + TABLE
    .fill 511, 8, 0
gibibytes:
    .set index, 0
    .rept {mapped_gib}
    .quad large_pages + index * 4096 + TABLE
    .set index, index + 1
    .endr
    .quad window_directory + TABLE
    .balign 4096
large_pages:
    .set index, 0
    .rept {mapped_gib} * 512
    .if index / 512 == 3
    .quad (index << 21) + LARGE_PAGE + UNCACHED
    .else
    .quad (index << 21) + LARGE_PAGE
    .endif
    .set index, index + 1
    .endr
window_directory:
    .quad window_table + TABLE
    .balign 4096
.globl window_table
window_table:
    .fill 512, 8, 0

.globl idt
idt:
    .fill {vectors} * 2, 8, 0
gdt:
    .quad 0
    .quad 0x00af9b000000ffff            # ring 0 code
    .quad 0x00cf93000000ffff            # ring 0 data
    .quad 0x00cff3000000ffff            # USER_DATA
    .quad 0x00affb000000ffff            # USER_CODE
    .quad 0x0000890000000168, 0         # TASK, less its address
gdt_pointer:
    .word gdt_pointer - gdt - 1
    .quad gdt
idt_pointer:
    .word {vectors} * 16 - 1
    .quad idt
.balign 16
task_state:
    .long 0
    .quad kernel_stack
    .fill 90, 1, 0
    .word 104
    .fill 256, 1, 0                     # opens the ports below 0x800, since software KVM ignores IOPL
    .byte 0xff

# The two stacks meet in one page, so that a request dirties fewer.
.balign 4096
    .fill 0x10000 - 128, 1, 0
user_stack:
    .fill 128, 1, 0
kernel_stack:
