/* A panic aborts, so nothing unwinds through Rust's code. */
SECTIONS { /DISCARD/ : { *.rcgu.o(.eh_frame) } } INSERT AFTER .text;
