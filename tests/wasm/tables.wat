;; A stateful module whose state is outside its memory. Its input is one byte: it moves its state
;; on, unless that is "?", prints the state as digits, and traps if the byte is "!".
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  ;; Two iovecs: one byte at 32, and five bytes at 40.
  (data (i32.const 0) "\20\00\00\00\01\00\00\00\28\00\00\00\05\00\00\00")
  (table $functions 2 funcref)
  (elem (i32.const 0) $one $two)
  (global $calls (mut i64) (i64.const 0))
  (global $starts (mut i32) (i32.const 0))
  (global $held (mut funcref) (ref.func $three))
  (func $one (result i32) (i32.const 1))
  (func $two (result i32) (i32.const 2))
  (func $three (result i32) (i32.const 3))
  (func $start (global.set $starts (i32.add (global.get $starts) (i32.const 1))))
  (start $start)

  (func $digit (param $at i32) (param $value i32)
    (i32.store8 offset=40 (local.get $at) (i32.add (local.get $value) (i32.const 48))))

  (func (export "run") (result i32) (local $first funcref)
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 16)))
    (if (i32.ne (i32.load8_u (i32.const 32)) (i32.const 63)) (then
      (global.set $calls (i64.add (global.get $calls) (i64.const 1)))
      ;; Three functions go round, through the table and the global.
      (local.set $first (table.get $functions (i32.const 0)))
      (table.set $functions (i32.const 0) (table.get $functions (i32.const 1)))
      (table.set $functions (i32.const 1) (global.get $held))
      (global.set $held (local.get $first))
      (drop (table.grow $functions (ref.null func) (i32.const 1)))))
    (call $digit (i32.const 0) (global.get $starts))
    (call $digit (i32.const 1) (i32.wrap_i64 (global.get $calls)))
    (call $digit (i32.const 2) (table.size $functions))
    (call $digit (i32.const 3) (call_indirect (result i32) (i32.const 0)))
    (call $digit (i32.const 4) (call_indirect (result i32) (i32.const 1)))
    (drop (call $write (i32.const 1) (i32.const 8) (i32.const 1) (i32.const 16)))
    (if (i32.eq (i32.load8_u (i32.const 32)) (i32.const 33)) (then (unreachable)))
    (i32.const 0)))
