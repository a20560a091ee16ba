ENTRY(_start)

/* One segment and no notes, so that every loader takes the 64-bit Linux boot protocol. */
PHDRS { all PT_LOAD; }

SECTIONS {
    . = 1M;
    .text : { *(.text .text.*) } :all
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .got) } :all
    /* Zeroed data is in the file too: loaders do not promise to clear it. */
    .data : ALIGN(4K) { *(.data .data.* .bss .bss.*) } :all
    ASSERT(. <= 2M, "the probe reaches into the arena")
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note .note.* .comment) }
}
