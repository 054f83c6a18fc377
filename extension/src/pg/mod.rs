//! The one layer over Postgres's C interface. All `unsafe` is in this tree, and so is each
//! difference between versions. Nothing here decides anything.
//!
//! Soundness rests on three facts. A backend has one thread. Pointers that Postgres passes to a
//! hook are valid until it returns, and the wrappers here borrow them no longer. A Postgres error
//! is a `longjmp`, so a frame that it may cross holds nothing with a destructor: calls through
//! `pg_sys` turn it into an unwind, and calls through [`ffi`] are made only from such frames.
#![allow(unsafe_code)]

pub mod catalog;
pub mod client;
mod entry;
mod ffi;
pub mod guc;
pub mod hooks;
pub mod limits;
pub mod log;
mod parents;
pub mod plan;
mod policies;
mod rechecks;
pub mod row;
mod scans;
pub mod server;
pub mod shared;
pub mod shortcuts;
pub mod signatures;
pub mod sql;
mod statistics;
pub mod tree;
pub mod utility;

use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys;
pub use pgrx::pg_sys::Oid;

/// The bytes of a C string, if there is one.
///
/// # Safety
/// `text` is null or a C string that outlives `'a`.
unsafe fn bytes<'a>(text: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// A copy of a C string, empty for null.
///
/// # Safety
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { bytes(text) }.unwrap_or_default()).into_owned()
}

/// `text` up to its first NUL, as C would read it.
fn c_string(text: impl AsRef<[u8]>) -> CString {
    let text = text.as_ref();
    CStr::from_bytes_until_nul(text)
        .map_or_else(|_| CString::new(text).unwrap_or_default(), CString::from)
}

/// `text` in the current memory context.
fn palloc_string(text: impl AsRef<[u8]>) -> *mut c_char {
    // SAFETY: pstrdup only reads the string.
    unsafe { pg_sys::pstrdup(c_string(text).as_ptr()) }
}

/// # Safety
/// `list` is NIL or a list that does not change during `'a`.
unsafe fn cells<'a>(list: *const pg_sys::List) -> &'a [pg_sys::ListCell] {
    // SAFETY: the caller's promise; a list that is not NIL has `length` cells.
    unsafe {
        list.as_ref()
            .map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

/// # Safety
/// As [`cells`], and the list holds pointers to `T`.
unsafe fn items<'a, T: 'a>(list: *const pg_sys::List) -> impl Iterator<Item = &'a T> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().filter_map(|cell| cell.ptr_value.cast::<T>().as_ref()) }
}

/// A list of pointers to `items`, in the current memory context.
fn list_of<'a, T: 'a>(items: impl Iterator<Item = &'a T>) -> *mut pg_sys::List {
    items.fold(std::ptr::null_mut(), |list, item| {
        // SAFETY: the list is NIL or our own, and lappend only stores the pointer.
        unsafe { pg_sys::lappend(list, std::ptr::from_ref(item).cast_mut().cast()) }
    })
}

/// `node` as a `T`, if it has that tag.
///
/// # Safety
/// `node` is null or a node that outlives `'a`, and `tag` is the tag of `T`.
unsafe fn node_as<'a, T>(node: *const pg_sys::Node, tag: pg_sys::NodeTag) -> Option<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { node.as_ref().filter(|node| node.type_ == tag).map(|_| &*node.cast()) }
}
