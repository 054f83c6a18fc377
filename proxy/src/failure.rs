//! What a client is told when something fails.

use std::fmt::{self, Write};

use pg_deputy_core::reason::{Reason, Refusal};
use serde_json::{Value, json};

use crate::wire::{Fields, build};

macro_rules! causes {
    ($($variant:ident => $sqlstate:literal $code:literal,)*) => {
        /// The proxy's own reasons. Those that it shares with the database are [`Reason`]s.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Cause { $($variant,)* }

        impl Cause {
            pub const ALL: &[Cause] = &[$(Cause::$variant,)*];

            pub fn code(self) -> &'static str {
                match self { $(Cause::$variant => $code,)* }
            }

            pub fn sqlstate(self) -> &'static str {
                match self { $(Cause::$variant => $sqlstate,)* }
            }
        }
    };
}

causes! {
    AgentLoginFailed => "28P01" "agent_login_failed",
    TooManyFailedLogins => "28000" "too_many_failed_logins",
    TlsRequired => "28000" "tls_required",
    UserTokenMissing => "28000" "user_token_missing",
    ScopeNotGranted => "28000" "scope_not_granted",
    ExchangeRefused => "28000" "exchange_refused",
    ExchangeInvalid => "28000" "exchange_invalid",
    SubjectChanged => "28000" "subject_changed",
    TooManyRenewals => "28000" "too_many_renewals",
    AgentChanged => "28000" "agent_changed",
    UnknownDatabase => "3D000" "unknown_database",
    TokenMisplaced => "42601" "token_misplaced",
    IssuerUnavailable => "08006" "issuer_unavailable",
    DatabaseUnavailable => "08006" "database_unavailable",
    DatabaseConnectionLost => "08006" "database_connection_lost",
    ProtocolViolation => "08P01" "protocol_violation",
    Unsupported => "0A000" "unsupported",
    TooManyClients => "53300" "too_many_clients",
    TooMuchMemory => "53200" "too_much_memory",
    PoolQueueFull => "53300" "pool_queue_full",
    PoolTimeout => "53300" "pool_timeout",
    MessageTooLarge => "54000" "message_too_large",
    TooManyStatements => "54000" "too_many_statements",
    LoginTimeout => "57014" "login_timeout",
    Cancelled => "57014" "cancelled",
    SlowReader => "57014" "slow_reader",
    ShuttingDown => "57P01" "shutting_down",
    ApprovalRetry => "40001" "approval_retry",
    ApprovalLimit => "42501" "approval_limit",
    ApprovalPaused => "42501" "approval_paused",
    ApprovalUnavailable => "42501" "approval_unavailable",
}

impl Cause {
    pub fn because(self, message: impl fmt::Display) -> Failure {
        Failure::with_reason(self.sqlstate(), self.code(), message, json!({}))
    }
}

/// The fields of an ErrorResponse or a NoticeResponse, made here or by Postgres.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    fields: Vec<(u8, Vec<u8>)>,
    /// Our text is UTF-8. Postgres's is in the client's encoding already.
    ours: bool,
}

const MESSAGE: u8 = b'M';
const SQLSTATE: u8 = b'C';
const SEVERITY: u8 = b'V';
const LOCAL_SEVERITY: u8 = b'S';

impl Failure {
    /// `reason: message`, with JSON in DETAIL: the members of `detail`, and `reason`.
    pub fn with_reason(
        sqlstate: &str,
        reason: &str,
        message: impl fmt::Display,
        mut detail: Value,
    ) -> Self {
        detail["reason"] = reason.into();
        Self::like_postgres(sqlstate, format!("{reason}: {message}").as_bytes())
            .with_field(b'D', detail.to_string().as_bytes())
    }

    /// An error that Postgres would give in just these words, were the client's statements on it.
    pub fn like_postgres(sqlstate: &str, message: &[u8]) -> Self {
        let empty = Self { fields: Vec::new(), ours: true };
        empty
            .severity("ERROR")
            .with_field(SQLSTATE, sqlstate.as_bytes())
            .with_field(MESSAGE, message)
    }

    /// Reads the body of a message. A field that was cut short is kept as far as it goes.
    pub fn parse(body: &[u8]) -> Self {
        let (mut rest, mut fields) = (Fields(body), Vec::new());
        while let Some(kind) = rest.byte().filter(|kind| *kind != 0) {
            let value = rest.text().unwrap_or_else(|| {
                let cut = std::mem::take(&mut rest.0);
                &cut[..cut.iter().rposition(u8::is_ascii).map_or(0, |last| last + 1)]
            });
            fields.push((kind, value.to_vec()));
        }
        Self { fields, ours: false }
    }

    pub fn with_field(mut self, kind: u8, value: &[u8]) -> Self {
        // A NUL would end the field, and let the rest of the text pose as other fields.
        let value = value.iter().map(|b| if *b == 0 { b' ' } else { *b }).collect();
        match self.fields.iter_mut().find(|(known, _)| *known == kind) {
            Some(field) => field.1 = value,
            None => self.fields.push((kind, value)),
        }
        self
    }

    pub fn severity(self, severity: &str) -> Self {
        let severity = severity.as_bytes();
        self.with_field(LOCAL_SEVERITY, severity).with_field(SEVERITY, severity)
    }

    /// Replaces the first `from` in the message.
    pub fn reworded(self, from: &[u8], to: &[u8]) -> Self {
        let message = self.field(MESSAGE);
        let Some(at) = memchr::memmem::find(message, from) else { return self };
        let message = [&message[..at], to, &message[at + from.len()..]].concat();
        self.with_field(MESSAGE, &message)
    }

    pub fn is_fatal(&self) -> bool {
        matches!(self.field(SEVERITY), b"FATAL" | b"PANIC")
    }

    pub fn sqlstate(&self) -> &[u8] {
        self.field(SQLSTATE)
    }

    pub fn is(&self, cause: Cause) -> bool {
        self.code() == cause.code()
    }

    pub fn reason(&self) -> Option<Reason> {
        Reason::of_message(&self.to_string())
    }

    /// The reason's name: one of a fixed set, so it can label a metric.
    pub fn code(&self) -> &'static str {
        let first_word = self.field(MESSAGE).split(|b| *b == b':').next();
        let causes = Cause::ALL.iter().map(|cause| cause.code());
        let mut codes = causes.chain(Reason::ALL.iter().map(|reason| reason.code()));
        codes.find(|code| Some(code.as_bytes()) == first_word).unwrap_or("other")
    }

    /// A whole message. For a client whose encoding is not UTF-8, our text is escaped to ASCII.
    pub fn to_frame(&self, tag: u8, client_reads_utf8: bool) -> Vec<u8> {
        let mut out = Vec::new();
        build::frame(&mut out, tag, |out| {
            for (kind, value) in &self.fields {
                out.push(*kind);
                if self.ours && !client_reads_utf8 {
                    build::text(out, escape_to_ascii(value).as_bytes());
                } else {
                    build::text(out, value);
                }
            }
            out.push(0);
        });
        out
    }

    fn field(&self, kind: u8) -> &[u8] {
        self.fields.iter().find(|(known, _)| *known == kind).map_or(&[], |(_, value)| value)
    }
}

impl From<Refusal> for Failure {
    fn from(Refusal { reason, message }: Refusal) -> Self {
        Self::with_reason(reason.sqlstate(), reason.code(), message, json!({}))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.field(MESSAGE)))
    }
}

/// With JSON's escapes, so that DETAIL stays JSON.
fn escape_to_ascii(text: &[u8]) -> String {
    String::from_utf8_lossy(text).encode_utf16().fold(String::new(), |mut ascii, unit| {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => ascii.push(byte.into()),
            None => _ = write!(ascii, "\\u{unit:04x}"),
        }
        ascii
    })
}
