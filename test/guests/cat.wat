;; Prints the start of each file whose absolute path is an argument. Exits with 1 if an open fails.
(module
  (import "wasi_snapshot_preview1" "args_sizes_get" (func $args_sizes (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "args_get" (func $args (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "path_open"
    (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))

  ;; The memory has the argument count at 0, a descriptor at 8, an iovec at 16, argv at 1024,
  ;; the argument strings at 4096, and the read buffer at 32768.
  (memory (export "memory") 1)

  (func $length (param $text i32) (result i32) (local $end i32)
    (local.set $end (local.get $text))
    (loop $next
      (if (i32.load8_u (local.get $end))
        (then (local.set $end (i32.add (local.get $end) (i32.const 1))) (br $next))))
    (i32.sub (local.get $end) (local.get $text)))

  ;; Descriptor 3 is the preopen for `/`, so the path's leading slash is skipped.
  (func $print (param $path i32) (result i32)
    (local.set $path (i32.add (local.get $path) (i32.const 1)))
    (if (call $open (i32.const 3) (i32.const 1) (local.get $path) (call $length (local.get $path))
          (i32.const 0) (i64.const 2) (i64.const 0) (i32.const 0) (i32.const 8))
      (then (return (i32.const 1))))
    (i32.store (i32.const 16) (i32.const 32768))
    (i32.store (i32.const 20) (i32.const 32768))
    (drop (call $read (i32.load (i32.const 8)) (i32.const 16) (i32.const 1) (i32.const 20)))
    (call $write (i32.const 1) (i32.const 16) (i32.const 1) (i32.const 24)))

  (func (export "_start") (local $index i32) (local $failed i32)
    (drop (call $args_sizes (i32.const 0) (i32.const 4)))
    (drop (call $args (i32.const 1024) (i32.const 4096)))
    (loop $next
      (local.set $index (i32.add (local.get $index) (i32.const 1)))
      (if (i32.lt_u (local.get $index) (i32.load (i32.const 0)))
        (then
          (local.set $failed (i32.or (local.get $failed)
            (call $print (i32.load offset=1024 (i32.shl (local.get $index) (i32.const 2))))))
          (br $next))))
    (call $exit (i32.ne (local.get $failed) (i32.const 0)))))
