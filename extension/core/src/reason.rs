//! Why the database refuses something.

use std::fmt;

/// A reason, and a sentence for the client that names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.code(), self.message)
    }
}

impl std::error::Error for Refusal {}

macro_rules! reasons {
    ($($sqlstate:literal { $($variant:ident => $code:literal,)* })*) => {
        /// The stable first word of an error message.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason { $($($variant,)*)* }

        impl Reason {
            pub const ALL: &[Reason] = &[$($(Reason::$variant,)*)*];

            pub fn code(self) -> &'static str {
                match self { $($(Reason::$variant => $code,)*)* }
            }

            pub fn sqlstate(self) -> &'static str {
                match self { $($(Reason::$variant => $sqlstate,)*)* }
            }
        }
    };
}

reasons! {
    "28000" {
        TokenMalformed => "token_malformed",
        TokenType => "token_type",
        TokenAlgorithm => "token_algorithm",
        UntrustedIssuer => "untrusted_issuer",
        KeysUnavailable => "keys_unavailable",
        UnknownKey => "unknown_key",
        TokenSignature => "token_signature",
        WrongAudience => "wrong_audience",
        TokenExpired => "token_expired",
        TokenNotYetValid => "token_not_yet_valid",
        SubjectMissing => "subject_missing",
        BearerToken => "bearer_token",
        TokenRevoked => "token_revoked",
        ActorNotAllowed => "actor_not_allowed",
        ProofMalformed => "proof_malformed",
        ProofType => "proof_type",
        ProofAlgorithm => "proof_algorithm",
        ProofKey => "proof_key",
        ProofSignature => "proof_signature",
        ProofMethod => "proof_method",
        ProofTarget => "proof_target",
        ProofTime => "proof_time",
        ProofNonce => "proof_nonce",
        ProofTokenHash => "proof_token_hash",
        KeyMismatch => "key_mismatch",
        ChannelOnly => "channel_only",
        ChannelMessage => "channel_message",
        ChannelReplay => "channel_replay",
        AlreadyAttached => "already_attached",
        RoleNotConfined => "role_not_confined",
    }
    "42501" {
        TokenRequired => "token_required",
        InsufficientScope => "insufficient_scope",
        OperationForbidden => "operation_forbidden",
        ColumnNotAllowed => "column_not_allowed",
        RowNotOwned => "row_not_owned",
        ReferenceNotAllowed => "reference_not_allowed",
        CascadeNotAllowed => "cascade_not_allowed",
        StatementNotAllowed => "statement_not_allowed",
        RelationNotAllowed => "relation_not_allowed",
        FunctionNotAllowed => "function_not_allowed",
        SettingNotAllowed => "setting_not_allowed",
        PermissionDenied => "permission_denied",
        RuleBroken => "rule_broken",
        TooManyRows => "too_many_rows",
        ApprovalRequired => "approval_required",
        ApprovalDenied => "approval_denied",
        ApprovalExpired => "approval_expired",
        ApprovalSpent => "approval_spent",
        ApprovalInvalid => "approval_invalid",
        ChangedSinceApproval => "changed_since_approval",
        ChangeTooLarge => "change_too_large",
        ReadOnlyServer => "read_only_server",
    }
    "23503" {
        ReferenceNotFound => "reference_not_found",
    }
    "53200" {
        SessionRetired => "session_retired",
    }
    "25P04" {
        TransactionTimeout => "transaction_timeout",
    }
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into() }
    }

    /// The reason that an error message starts with.
    pub fn of_message(message: &str) -> Option<Self> {
        let (code, _) = message.split_once(':')?;
        Self::ALL.iter().copied().find(|reason| reason.code() == code)
    }
}

/// Refuses unless `holds`.
pub fn require(holds: bool, reason: Reason, message: &str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(reason.because(message)) }
}
