//! Errors and the server log.

use std::ffi::{c_char, c_int, c_void};

use pg_deputy_core::reason::Refusal;
use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode, pg_sys};

use super::{bytes, c_string, ffi};

const WRITER: &std::ffi::CStr = c"pg_deputy_audit";

/// Fails the statement, or before login, the connection.
pub fn raise(refusal: &Refusal, detail: String) -> ! {
    let code = PgSqlErrorCode::from(encode_sqlstate(refusal.reason.sqlstate()));
    // A NUL, which a token's claim can hold, would cut the message short.
    let message = refusal.to_string().replace('\0', "\u{fffd}");
    ErrorReport::new(code, sendable(message), "pg_deputy")
        .set_detail(sendable(detail))
        .report(PgLogLevel::ERROR);
    unreachable!("an ERROR does not return")
}

/// One character that the client's encoding lacks would turn the error into another. JSON's
/// escapes serve in a message too.
fn sendable(text: String) -> String {
    use pg_sys::pg_enc::{PG_SQL_ASCII, PG_UTF8};
    // SAFETY: it reads a global.
    if [PG_UTF8, PG_SQL_ASCII].contains(&(unsafe { pg_sys::pg_get_client_encoding() } as _)) {
        return text;
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(ascii @ ..0x80) => char::from(ascii).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}

/// Whether `log_min_messages` is above ERROR. In the server's log, LOG is.
pub fn drops_errors() -> bool {
    // SAFETY: a plain global.
    let level = unsafe { pg_sys::log_min_messages };
    level == pg_sys::LOG as c_int || level > PgLogLevel::ERROR as c_int
}

/// Writes one line that the client never gets, with no statement or context after it.
pub fn write(line: &[u8]) {
    let line = c_string(line);
    // SAFETY: ereport, spelt out. The format is constant.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            if ffi::errstart(pg_sys::LOG_SERVER_ONLY as c_int, std::ptr::null()) {
                ffi::errmsg_internal(c"%s".as_ptr(), line.as_ptr());
                ffi::errhidestmt(true);
                ffi::errhidecontext(true);
                ffi::errfinish(c"log.rs".as_ptr(), line!() as c_int, WRITER.as_ptr());
            }
        });
    }
}

/// Runs a foreign key's action. It has the owner's rights, so if a constraint then fails, the
/// DETAIL would print the row, whoever's it is.
pub(super) fn without_row_values(run: impl FnOnce() + Copy) {
    unsafe extern "C-unwind" fn replace_detail(_: *mut c_void) {
        // SAFETY: a context callback may add to the error that is being raised.
        unsafe {
            if ffi::geterrcode() & 0xfff == encode_sqlstate("23000") {
                ffi::errdetail_internal(
                    c"A foreign key's action led to this row, so its values are not shown."
                        .as_ptr(),
                );
            }
        }
    }
    // SAFETY: the entry is unlinked on return. After an error, whoever catches it resets the stack.
    unsafe {
        let mut entry = pg_sys::ErrorContextCallback {
            previous: pg_sys::error_context_stack,
            callback: Some(replace_detail),
            arg: std::ptr::null_mut(),
        };
        pg_sys::error_context_stack = &raw mut entry;
        run();
        pg_sys::error_context_stack = entry.previous;
    }
}

/// A message on its way to the log and the client.
pub struct Entry<'a>(&'a mut pg_sys::ErrorData);

impl<'a> Entry<'a> {
    pub(super) fn new(error: &'a mut pg_sys::ErrorData) -> Self {
        Self(error)
    }

    /// ERROR or worse.
    pub fn is_error(&self) -> bool {
        self.0.elevel >= pgrx::PgLogLevel::ERROR as c_int
    }

    pub fn has_sqlstate(&self, sqlstate: &str) -> bool {
        self.0.sqlerrcode == encode_sqlstate(sqlstate)
    }

    /// Whether it comes from [`write`].
    pub fn is_audit_record(&self) -> bool {
        // SAFETY: the entry owns the string, or it is static.
        unsafe { bytes(self.0.funcname) == Some(WRITER.to_bytes()) }
    }

    pub fn replace_detail(&mut self, detail: &str) {
        if !self.0.detail.is_null() {
            replace_text(&mut self.0.detail, detail.as_bytes());
        }
    }

    pub fn message(&self) -> String {
        // SAFETY: the entry owns the string.
        unsafe { super::string(self.0.message) }
    }

    pub fn replace(&mut self, refusal: &Refusal) {
        self.0.sqlerrcode = encode_sqlstate(refusal.reason.sqlstate());
        replace_text(&mut self.0.message, refusal.to_string().as_bytes());
    }

    /// Passes each of its texts through `edit`, which returns `None` to keep it.
    pub fn edit(&mut self, edit: impl Fn(&[u8]) -> Option<Vec<u8>>) {
        let error = &mut *self.0;
        for text in [
            &mut error.message,
            &mut error.detail,
            &mut error.detail_log,
            &mut error.hint,
            &mut error.context,
            &mut error.internalquery,
        ] {
            // SAFETY: the entry owns the string.
            if let Some(edited) = unsafe { bytes(*text) }.and_then(&edit) {
                replace_text(text, &edited);
            }
        }
    }

    pub fn hide_statement(&mut self) {
        self.0.hide_stmt = true;
    }
}

fn replace_text(text: &mut *mut c_char, new: &[u8]) {
    // SAFETY: the hook runs in the entry's memory context, and the old text is allocated in it. A
    // log hook must raise no error, so without memory the old text is emptied instead.
    unsafe {
        let copy = pg_sys::palloc_extended(
            new.len() + 1,
            (pg_sys::MCXT_ALLOC_NO_OOM | pg_sys::MCXT_ALLOC_ZERO | pg_sys::MCXT_ALLOC_HUGE)
                as c_int,
        );
        if copy.is_null() {
            **text = 0;
        } else {
            copy.cast::<u8>().copy_from(new.as_ptr(), new.len());
            pg_sys::pfree(std::mem::replace(text, copy.cast()).cast());
        }
    }
}

/// MAKE_SQLSTATE.
fn encode_sqlstate(sqlstate: &str) -> c_int {
    sqlstate.bytes().rev().fold(0, |code, digit| code << 6 | c_int::from(digit - b'0'))
}
