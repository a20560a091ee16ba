//! A Node addon that has OpenSSL take every random byte from the kernel, which init reseeds.
//!
//! OpenSSL's own generator is in the process's memory, so every fork would make the same keys. This
//! links to no C library, and so loads into any Node, whose OpenSSL supplies its one import.

#![no_std]

use core::arch::asm;
use core::ffi::{c_int, c_void};

type Fill = unsafe extern "C" fn(*mut u8, c_int) -> c_int;

/// `RAND_METHOD`.
#[repr(C)]
struct Method {
    seed: extern "C" fn(*const u8, c_int) -> c_int,
    bytes: Fill,
    cleanup: Option<extern "C" fn()>,
    add: extern "C" fn(*const u8, c_int, f64) -> c_int,
    pseudorand: Fill,
    status: extern "C" fn() -> c_int,
}

static KERNEL: Method = Method { seed, bytes: fill, cleanup: None, add, pseudorand: fill, status };

unsafe extern "C" {
    fn RAND_set_rand_method(method: *const Method) -> c_int;
}

#[unsafe(no_mangle)]
extern "C" fn napi_register_module_v1(_env: *mut c_void, exports: *mut c_void) -> *mut c_void {
    // SAFETY: the method is static, and Node never unloads an addon that has registered.
    unsafe { RAND_set_rand_method(&raw const KERNEL) };
    exports
}

unsafe extern "C" fn fill(buffer: *mut u8, len: c_int) -> c_int {
    const SYS_GETRANDOM: isize = 318;
    const EINTR: isize = 4;
    let mut done = 0;
    while done < len as isize {
        let mut result = SYS_GETRANDOM;
        // SAFETY: the kernel writes only within the caller's buffer.
        unsafe {
            asm!(
                "syscall",
                inout("rax") result,
                in("rdi") buffer.offset(done),
                in("rsi") len as isize - done,
                in("rdx") 0,
                out("rcx") _,
                out("r11") _,
            );
        }
        if result >= 0 {
            done += result;
        } else if result != -EINTR {
            return 0;
        }
    }
    1
}

extern "C" fn seed(_: *const u8, _: c_int) -> c_int {
    1
}

extern "C" fn add(_: *const u8, _: c_int, _: f64) -> c_int {
    1
}

extern "C" fn status() -> c_int {
    1
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it ends the process.
    unsafe { asm!("ud2", options(noreturn)) }
}
