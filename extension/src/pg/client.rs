//! The connection to the client: its startup packet, and messages to it.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use pg_deputy_core::crypto;
use pg_deputy_core::settings::Settings;
use pgrx::pg_sys;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::panic::pgrx_extern_c_guard as guard;

use super::ffi::Port;
use super::{bytes, c_string, ffi, items, palloc_string, string};

/// A client that has authenticated, and whose settings Postgres has not applied yet.
pub struct Startup<'a>(&'a mut Port);

impl<'a> Startup<'a> {
    pub(super) fn new(port: &'a mut Port) -> Self {
        Self(port)
    }

    pub fn role(&self) -> pg_sys::Oid {
        // SAFETY: a backend that has authenticated has a user name. An unknown one is an error.
        unsafe { pg_sys::get_role_oid(self.0.user_name, false) }
    }

    pub fn is_replication(&self) -> bool {
        // SAFETY: a plain global.
        unsafe { pg_sys::am_walsender }
    }

    /// The parameter `options`.
    pub fn options(&self) -> &[u8] {
        // SAFETY: the port owns the string.
        unsafe { bytes(self.0.cmdline_options) }.unwrap_or_default()
    }

    /// The other parameters, which win over `options`.
    pub fn parameters(&self) -> Settings {
        // SAFETY: guc_options holds C strings, a name and a value in turn.
        let texts: Vec<_> =
            unsafe { items::<c_char>(self.0.guc_options) }.map(std::ptr::from_ref).collect();
        // SAFETY: as above.
        let pair = |pair: &[*const c_char]| unsafe {
            (string(pair[0]).to_ascii_lowercase(), bytes(pair[1]).unwrap_or_default().to_vec())
        };
        texts.chunks_exact(2).map(pair).collect()
    }

    /// Has Postgres apply `settings` in place of all that the client sent.
    pub fn replace(&mut self, settings: &Settings) {
        // SAFETY: the list is built in TopMemoryContext, like the one that it replaces.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
            self.0.cmdline_options = std::ptr::null_mut();
            self.0.guc_options = settings
                .iter()
                .flat_map(|(name, value)| [name.as_bytes(), value])
                .fold(std::ptr::null_mut(), |list, text| {
                    pg_sys::lappend(list, palloc_string(text).cast())
                });
            pg_sys::MemoryContextSwitchTo(outer);
        }
    }
}

thread_local! {
    static SOCKET: Cell<*const ffi::CommMethods> = const { Cell::new(std::ptr::null()) };
    /// The bytes of rows since the last flush.
    static STREAMED: Cell<usize> = const { Cell::new(0) };
}

/// Postgres sends a long result 8 KB at a time, and each piece wakes the reader. Past this many
/// bytes the kernel gathers them into whole segments, until the next flush or for 200 ms.
const CORK_AFTER: usize = 32 * 1024;

/// Lets us act just before a ReadyForQuery and a CloseComplete, where no hook runs.
pub(super) fn watch_ready() {
    // SAFETY: the copy lives as long as the process, and differs only in two methods.
    unsafe {
        SOCKET.set(ffi::PqCommMethods);
        let mut methods = *ffi::PqCommMethods;
        (methods.putmessage, methods.flush) = (put_message, flush);
        ffi::PqCommMethods = Box::leak(Box::new(methods));
    }
}

unsafe extern "C-unwind" fn put_message(tag: c_char, body: *const c_char, length: usize) -> c_int {
    // SAFETY: `body` has `length` bytes, and SOCKET was set before this function was installed.
    unsafe {
        match tag as u8 {
            // Rows come from a statement, which has its deadline.
            b'D' | b'd' => {
                let before = STREAMED.replace(STREAMED.get().saturating_add(length));
                if before < CORK_AFTER && STREAMED.get() >= CORK_AFTER {
                    cork(true);
                }
            }
            b'Z' if length == 1 => guard(|| crate::session::ready(*body as u8 == b'I')),
            b'3' => guard(crate::attach::after_close),
            // Bind and Describe of a cached statement take locks, and pass no hook.
            _ if !super::limits::has_deadline() && ffi::IsTransactionState() => {
                guard(crate::limits::start_deadline);
            }
            _ => {}
        }
        match tag as u8 {
            b'E' => guard(super::limits::keep_deadline),
            // The limit is lifted for a commit or a rollback, and one of these follows.
            b'C' | b'Z' => guard(crate::limits::limit_memory),
            _ => {}
        }
        ((*SOCKET.get()).putmessage)(tag, body, length)
    }
}

unsafe extern "C-unwind" fn flush() -> c_int {
    // SAFETY: SOCKET was set before this function was installed.
    let status = unsafe { ((*SOCKET.get()).flush)() };
    if STREAMED.take() >= CORK_AFTER {
        cork(false);
    }
    status
}

/// A Unix socket refuses it, and needs none.
fn cork(on: bool) {
    let on = c_int::from(on);
    // SAFETY: a session with a client has a port, and the call only reads `on`.
    unsafe {
        let socket = (*pg_sys::MyProcPort.cast::<Port>()).sock;
        let size = size_of_val(&on) as libc::socklen_t;
        libc::setsockopt(socket, libc::IPPROTO_TCP, libc::TCP_CORK, (&raw const on).cast(), size);
    }
}

/// Waits for the client's next message, and takes it if it is CopyData, which Postgres would drop.
/// `read` gets `None` for one that is over `longest` or cut short. It must then raise an error,
/// and Postgres ends the session.
pub fn with_copy_data(longest: usize, read: impl FnOnce(Option<&[u8]>)) {
    let mut body = pg_sys::StringInfoData::default();
    let buffer = &raw mut body;
    // SAFETY: this is how COPY FROM reads. The buffer is in MessageContext, which outlasts `read`.
    unsafe {
        let outcome = guarded(|| {
            ffi::pq_startmsgread();
            if ffi::pq_peekbyte() != c_int::from(b'd') {
                ffi::pq_endmsgread();
                return None;
            }
            ffi::pq_getbyte();
            ffi::initStringInfo(buffer);
            Some(ffi::pq_getmessage(buffer, longest as c_int + 4))
        });
        if let Some(status) = outcome {
            read(
                (status == 0).then(|| std::slice::from_raw_parts(body.data.cast(), body.len as _)),
            );
        }
    }
}

/// Sends one of [`pg_deputy_core::channel::report`].
pub fn report(name: &str, value: &[u8]) {
    let body = format!("{name}\0{}\0", crypto::encode(value));
    // SAFETY: only a confined session reports, and it has a client. A failed write ends the
    // session at its next read.
    unsafe {
        guarded(|| {
            ((*ffi::PqCommMethods).putmessage)(b'S' as c_char, body.as_ptr().cast(), body.len())
        });
    }
}

/// Calls `read` with the SQL of the message that the backend is working on, if any.
pub fn with_statement_text<T>(read: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: Postgres keeps the string until the message is done.
    read(unsafe { bytes(pg_sys::debug_query_string) }.unwrap_or_default())
}

/// Replaces the statement that pg_stat_activity shows.
pub fn show_as_running(text: &[u8]) {
    // SAFETY: the text is copied.
    unsafe {
        pg_sys::pgstat_report_activity(pg_sys::BackendState::STATE_RUNNING, c_string(text).as_ptr())
    }
}
