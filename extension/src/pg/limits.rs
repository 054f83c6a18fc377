//! The deadline's timer, and the limit on this process's memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, LazyCell};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pgrx::pg_sys;

use super::ffi;

/// Why we are ending the session.
#[derive(Clone, Copy)]
pub enum Ending {
    Deadline = 1,
    Worn,
}

static ENDING: AtomicU8 = AtomicU8::new(0);
/// The memory allowance in force, in bytes. 0 is none.
static ALLOWANCE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    // SAFETY: timeouts are initialized before any hook of a session runs.
    static TIMER: LazyCell<i32> = LazyCell::new(|| unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| ffi::RegisterTimeout(ffi::USER_TIMEOUT, expire))
    });
    /// When the session must be idle again. `i64::MAX` is never.
    static DEADLINE: Cell<Option<pg_sys::TimestampTz>> = const { Cell::new(None) };
    static BUSY_SINCE: Cell<pg_sys::TimestampTz> = const { Cell::new(0) };
    /// RLIMIT_DATA as the server was started with.
    static OUTER_LIMIT: LazyCell<libc::rlimit> = const { LazyCell::new(|| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it only fills in `limit`.
        unsafe { libc::getrlimit(libc::RLIMIT_DATA, &mut limit) };
        limit
    }) };
    /// What the process used before it did any work for the client.
    static BASE: LazyCell<u64> = LazyCell::new(data_size);
}

pub fn has_deadline() -> bool {
    DEADLINE.get().is_some()
}

/// Ends the session after `milliseconds`. An error would not do: a client that sends nothing
/// would never see it, and would keep its locks.
pub fn set_deadline(milliseconds: i32) {
    // SAFETY: it only reads the clock.
    let now = unsafe { ffi::GetCurrentTimestamp() };
    BUSY_SINCE.set(now);
    DEADLINE.set(Some(if milliseconds == 0 {
        i64::MAX
    } else {
        now + i64::from(milliseconds) * 1000
    }));
    keep_deadline();
}

/// Returns how long ago the deadline was set.
pub fn clear_deadline() -> Duration {
    DEADLINE.take().map_or(Duration::ZERO, |_| {
        keep_deadline();
        // SAFETY: it only reads the clock.
        Duration::from_micros(unsafe { ffi::GetCurrentTimestamp() }.abs_diff(BUSY_SINCE.get()))
    })
}

/// Makes the timer agree with the deadline. Postgres stops every timer when an error reaches it.
pub fn keep_deadline() {
    // SAFETY: the timer is registered. Neither call raises an error.
    TIMER.with(|timer| unsafe {
        match DEADLINE.get() {
            None | Some(i64::MAX) => ffi::disable_timeout(**timer, false),
            Some(deadline) => ffi::enable_timeout_at(**timer, deadline),
        }
    });
}

pub fn ending() -> Option<Ending> {
    [Ending::Deadline, Ending::Worn]
        .into_iter()
        .find(|ending| *ending as u8 == ENDING.load(Relaxed))
}

/// Whether the process has grown by more than `bytes`, and cannot give them back.
pub fn keeps_more_than(bytes: u64) -> bool {
    let is_over = || data_size().saturating_sub(BASE.with(|base| **base)) > bytes;
    is_over() && {
        // SAFETY: it only returns free memory to the system.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0)
        };
        is_over()
    }
}

extern "C" fn expire() {
    end_session(Ending::Deadline);
}

/// Takes effect at Postgres's next check for interrupts. A signal handler may call it.
pub fn end_session(why: Ending) {
    ENDING.store(why as u8, Relaxed);
    // SAFETY: this is what Postgres's own handler of SIGTERM does.
    unsafe {
        (&raw mut pg_sys::ProcDiePending).write_volatile(1);
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
        ffi::SetLatch(pg_sys::MyLatch);
    }
}

/// Makes allocations fail once the process has grown by `bytes`. 0 lifts the limit.
pub fn limit_memory(bytes: u64) {
    if ALLOWANCE.load(Relaxed) == bytes {
        return;
    }
    ALLOWANCE.store(bytes, Relaxed);
    let mut limit = OUTER_LIMIT.with(|limit| **limit);
    if bytes > 0 {
        limit.rlim_cur = limit.rlim_cur.min(BASE.with(|base| **base) + bytes);
    }
    // SAFETY: it only reads `limit`. The soft limit stays within what it was.
    unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) };
}

fn data_size() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kilobytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmData:")?.split_whitespace().next()?.parse().ok());
    kilobytes.unwrap_or(0_u64) * 1024
}

/// Rust aborts when an allocation fails, and an abort restarts the whole server. So ours may
/// pass the limit, which is put back as soon as it has.
struct AboveTheLimit;

#[global_allocator]
static ALLOCATOR: AboveTheLimit = AboveTheLimit;

// SAFETY: each call goes to the system's allocator, again only if it failed and changed nothing.
unsafe impl GlobalAlloc for AboveTheLimit {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        retry_unlimited(|| unsafe { System.alloc(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        retry_unlimited(|| unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}

#[inline]
fn retry_unlimited(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let block = allocate();
    if !block.is_null() {
        return block;
    }
    let allowance = ALLOWANCE.load(Relaxed);
    limit_memory(0);
    let block = allocate();
    limit_memory(allowance);
    block
}
