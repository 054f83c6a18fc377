//! Shared memory: the signatures that some backend has checked, each as a hash of key and token.

use std::cell::Cell;

use pg_deputy_core::crypto::Hash;
use pgrx::pg_sys::{self, LWLockMode};

/// The newest first. All zeroes is a hash that nobody can hit.
type Bucket = [Hash; 4];

#[repr(C)]
struct Table {
    lock: *mut pg_sys::LWLock,
    buckets: [Bucket; 1 << 15],
}

const NAME: &std::ffi::CStr = c"pg_deputy signatures";

thread_local! {
    static TABLE: Cell<*mut Table> = const { Cell::new(std::ptr::null_mut()) };
}

pub fn contains(fact: &Hash) -> bool {
    // SAFETY: nobody writes under a shared lock.
    with_bucket(fact, LWLockMode::LW_SHARED, |bucket| unsafe { (*bucket).contains(fact) })
        .unwrap_or(false)
}

/// The oldest of its bucket makes way.
pub fn insert(fact: Hash) {
    // SAFETY: the lock makes the reference the only one.
    with_bucket(&fact, LWLockMode::LW_EXCLUSIVE, |bucket| unsafe {
        (*bucket).rotate_right(1);
        (*bucket)[0] = fact;
    });
}

pub(super) fn request() {
    super::shared::request_block(NAME, size_of::<Table>());
}

pub(super) fn attach() {
    // SAFETY: the table starts with its lock, and all zeroes is an empty one.
    TABLE.set(unsafe { super::shared::attach_block(NAME, size_of::<Table>()) });
}

fn with_bucket<T>(
    fact: &Hash,
    mode: LWLockMode::Type,
    work: impl FnOnce(*mut Bucket) -> T,
) -> Option<T> {
    let table = Some(TABLE.get()).filter(|table| !table.is_null())?;
    let index = usize::from(u16::from_le_bytes([fact[0], fact[1]]) >> 1);
    // SAFETY: the table is in shared memory for as long as the process lives.
    unsafe {
        pg_sys::LWLockAcquire((*table).lock, mode);
        let result = work(&raw mut (*table).buckets[index]);
        pg_sys::LWLockRelease((*table).lock);
        Some(result)
    }
}
