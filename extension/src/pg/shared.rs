//! Shared memory: issuers' keys, and whom each backend is serving.

use std::cell::{Cell, UnsafeCell};
use std::ffi::CStr;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

use pg_deputy_core::Time;
use pgrx::pg_sys;

const NAME: &CStr = c"pg_deputy";

/// How many key sets the server holds, over all databases.
pub const KEY_SLOTS: usize = 64;

/// One issuer's keys. All zeroes is an unused slot.
#[repr(C)]
pub struct KeySlot {
    /// Where the keys come from.
    pub source: Text<4096>,
    pub keys: Text<{ 128 * 1024 }>,
    pub error: Text<512>,
    /// [`Keys::version`] when `keys` last changed.
    pub version: u64,
    /// When the last fetch that worked began, and the last one of all.
    pub fetched_at: Time,
    pub tried_at: Time,
    /// When a backend last asked for a fetch, and last used the slot.
    pub wanted_at: Time,
    pub used_at: Time,
}

#[repr(C)]
pub struct Text<const N: usize> {
    length: usize,
    bytes: [u8; N],
}

#[repr(C)]
pub struct Keys {
    lock: *mut pg_sys::LWLock,
    worker: AtomicPtr<pg_sys::Latch>,
    version: AtomicU64,
    slots: UnsafeCell<[KeySlot; KEY_SLOTS]>,
}

/// Written by its backend alone, under a sequence lock.
#[repr(C)]
pub struct Seat {
    sequence: AtomicU32,
    /// 0 while no identity is attached.
    pid: AtomicI32,
    length: AtomicU32,
    text: [AtomicU8; 2048],
}

thread_local! {
    static KEYS: Cell<Option<&'static Keys>> = const { Cell::new(None) };
    static SEATS: Cell<&'static [Seat]> = const { Cell::new(&[]) };
}

pub(super) fn request() {
    request_block(NAME, size());
}

pub(super) fn attach() {
    // SAFETY: `Keys` starts with its lock, and all zeroes is valid for the rest and for a `Seat`.
    unsafe {
        let keys = attach_block::<Keys>(NAME, size());
        KEYS.set(Some(&*keys));
        SEATS.set(std::slice::from_raw_parts(keys.add(1).cast(), seat_count()));
    }
}

/// For shmem_request_hook.
pub(super) fn request_block(name: &'static CStr, size: usize) {
    // SAFETY: Postgres copies the name.
    unsafe {
        pg_sys::RequestAddinShmemSpace(size);
        pg_sys::RequestNamedLWLockTranche(name.as_ptr(), 1);
    }
}

/// For shmem_startup_hook in the postmaster, whose children inherit the pointer. A new block is
/// aligned to a cache line, and holds a pointer to its lock and then zeroes.
///
/// # Safety
/// [`request_block`] was called with the same arguments, and such a block is a valid `T`.
pub(super) unsafe fn attach_block<T>(name: &'static CStr, size: usize) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe {
        let mut found = false;
        let block = pg_sys::ShmemInitStruct(name.as_ptr(), size, &mut found);
        if !found {
            block.cast::<u8>().write_bytes(0, size);
            let lock = &raw mut (*pg_sys::GetNamedLWLockTranche(name.as_ptr())).lock;
            block.cast::<*mut pg_sys::LWLock>().write(lock);
        }
        block.cast()
    }
}

fn size() -> usize {
    size_of::<Keys>() + seat_count() * size_of::<Seat>()
}

fn seat_count() -> usize {
    // SAFETY: a plain global. Backend ids start at 1 before PostgreSQL 17.
    unsafe { pg_sys::MaxBackends as usize + 1 }
}

/// `None` when the library was not preloaded.
pub fn keys() -> Option<&'static Keys> {
    KEYS.get()
}

impl Keys {
    /// Rises whenever any slot's keys change.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub fn next_version(&self) -> u64 {
        self.version.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// `work` must be short and must not call Postgres.
    pub fn with<T>(&self, work: impl FnOnce(&mut [KeySlot]) -> T) -> T {
        // SAFETY: the lock makes the reference the only one.
        unsafe {
            pg_sys::LWLockAcquire(self.lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
            let result = work(&mut *self.slots.get());
            pg_sys::LWLockRelease(self.lock);
            result
        }
    }

    pub fn become_worker(&self) {
        // SAFETY: a plain global. A worker's latch is in shared memory.
        self.worker.store(unsafe { pg_sys::MyLatch }, Ordering::Release);
    }

    pub fn wake_worker(&self) {
        let latch = self.worker.load(Ordering::Acquire);
        if !latch.is_null() {
            // SAFETY: if the worker has gone, another process wakes for nothing.
            unsafe { pg_sys::SetLatch(latch) }
        }
    }
}

impl<const N: usize> Text<N> {
    pub fn capacity(&self) -> usize {
        N
    }

    pub fn get(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }

    /// Keeps as much of `text` as fits.
    pub fn set(&mut self, text: &str) {
        self.length = text.floor_char_boundary(N);
        self.bytes[..self.length].copy_from_slice(&text.as_bytes()[..self.length]);
    }
}

impl Seat {
    pub fn mine() -> Option<&'static Self> {
        // SAFETY: plain globals.
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let number = unsafe { pg_sys::MyBackendId };
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        let number = unsafe { pg_sys::MyProcNumber };
        SEATS.get().get(number as usize)
    }

    /// Each backend that has an identity attached, with as much of its text as fits.
    pub fn taken() -> Vec<(i32, Vec<u8>)> {
        SEATS.get().iter().filter_map(Self::read).collect()
    }

    pub fn describe<'a>(&self, parts: impl Iterator<Item = &'a str>) {
        self.sequence.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::Release);
        let mut length = 0;
        for part in parts {
            for (cell, byte) in self.text[length..].iter().zip(part.as_bytes()) {
                cell.store(*byte, Ordering::Relaxed);
            }
            length = (length + part.len()).min(self.text.len());
        }
        self.length.store(length as u32, Ordering::Relaxed);
        self.sequence.fetch_add(1, Ordering::Release);
    }

    /// Shows the text that was last given.
    pub fn take(&self) {
        // SAFETY: a plain global.
        self.pid.store(unsafe { pg_sys::MyProcPid }, Ordering::Release);
    }

    pub fn leave(&self) {
        self.pid.store(0, Ordering::Release);
    }

    fn read(&self) -> Option<(i32, Vec<u8>)> {
        loop {
            let sequence = self.sequence.load(Ordering::Acquire);
            let pid = Some(self.pid.load(Ordering::Acquire)).filter(|pid| *pid != 0)?;
            let length = self.length.load(Ordering::Relaxed) as usize;
            let text =
                self.text.iter().take(length).map(|cell| cell.load(Ordering::Relaxed)).collect();
            fence(Ordering::Acquire);
            if sequence.is_multiple_of(2) && sequence == self.sequence.load(Ordering::Relaxed) {
                return Some((pid, text));
            }
            pg_sys::check_for_interrupts!();
        }
    }
}
