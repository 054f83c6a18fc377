//! The formats that the extension and the proxy share: tokens, proofs, channel messages and
//! approvals. Nothing here does I/O or reads a clock; callers pass `now`.

pub mod approval;
pub mod channel;
pub mod crypto;
pub mod endpoint;
pub mod jwk;
pub mod jws;
pub mod key;
pub mod proof;
pub mod reason;
pub mod scope;
pub mod secret;
pub mod settings;
pub mod summary;
pub mod token;

/// Seconds since the Unix epoch. JWT times may be fractional.
pub type Time = f64;
