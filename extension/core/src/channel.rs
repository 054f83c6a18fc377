//! The channel: one signed proof for a connection, then one MAC for each transaction.

use aws_lc_rs::{constant_time, hmac};

use crate::crypto::{self, Hash};
use crate::reason::{Reason, Refusal, require};
use crate::secret::Secret;

/// Returns the nonce for the proof that opens the channel.
pub const NONCE_SQL: &str = "SELECT deputy.nonce()";
/// `$1` is a proof whose `htm` is [`crate::proof::CHANNEL`]. Returns the channel's secret.
pub const OPEN_SQL: &str = "SELECT deputy.open_channel($1)";

/// The longest message, in bytes.
pub const MAX_MESSAGE: usize = 4 << 20;

/// The most approvals that one transaction can present.
pub const MAX_APPROVALS: usize = 16;

/// ParameterStatus messages from the extension to the holder of the channel. SQL cannot forge
/// them. Each value is base64url, so that no client encoding alters it.
pub mod report {
    /// The next [`super::Attach::session_settings`] for this client.
    pub const SETTINGS: &str = "deputy.settings";
    /// A JSON [`crate::approval::Challenge`]. The error that it belongs to follows.
    pub const CHALLENGE: &str = "deputy.challenge";
    /// The statement that the client has deallocated, or nothing for all of them.
    pub const DEALLOCATE: &str = "deputy.deallocate";
    /// The backend will end after the ReadyForQuery that follows. The client's work is unharmed.
    pub const RETIRE: &str = "deputy.retire";
}

/// What one transaction brings.
#[derive(Clone, Default, PartialEq)]
pub struct Attach<'a> {
    pub token: &'a str,
    /// Space-separated scopes for which the agent may ask the user.
    pub may_request: &'a str,
    /// [`crate::settings::encode`] of the client's startup settings. RESET goes back to these.
    pub startup_settings: &'a [u8],
    /// The last [`report::SETTINGS`] for this client, decoded; empty before the first.
    pub session_settings: &'a [u8],
    /// Empty, or a proof for the token over [`Channel::next_nonce`].
    pub proof: &'a str,
    pub approvals: Vec<Approval<'a>>,
}

/// A step-up token, and the digest of the challenge that the user was asked about.
#[derive(Clone, PartialEq)]
pub struct Approval<'a> {
    pub token: &'a str,
    pub digest: &'a str,
}

/// One end of an open channel.
pub struct Channel {
    key: hmac::Key,
    /// The nonce that the opening proof signed.
    nonce: String,
    counter: u64,
}

/// A message that the holder of the channel's secret made, seen for the first time.
pub struct Received<'a> {
    pub attach: Attach<'a>,
    pub token_hash: Hash,
}

const MAC_LEN: usize = 32;

impl Channel {
    /// `secret` is what [`OPEN_SQL`] returned for a proof over `nonce`.
    pub fn new(secret: &Secret, nonce: &str) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
        Self { key, nonce: nonce.into(), counter: 0 }
    }

    /// The nonce for a proof inside the message that will be sealed next.
    pub fn next_nonce(&self) -> String {
        format!("{}.{}", self.nonce, self.counter + 1)
    }

    /// The nonce for a proof inside the message that was received last.
    pub fn last_nonce(&self) -> String {
        format!("{}.{}", self.nonce, self.counter)
    }

    /// Appends the next message to `out`. `token_hash` is the SHA-256 of `attach.token`.
    pub fn seal(&mut self, attach: &Attach, token_hash: &Hash, out: &mut Vec<u8>) {
        self.counter += 1;
        put(out, attach.token.as_bytes());
        let body = out.len();
        out.extend(self.counter.to_be_bytes());
        put(out, attach.may_request.as_bytes());
        put(out, attach.startup_settings);
        put(out, attach.session_settings);
        put(out, attach.proof.as_bytes());
        for approval in &attach.approvals {
            put(out, approval.token.as_bytes());
            put(out, approval.digest.as_bytes());
        }
        let mac = self.mac(token_hash, &out[body..]);
        out.extend(mac.as_ref());
    }

    pub fn receive<'a>(&mut self, message: &'a [u8]) -> Result<Received<'a>, Refusal> {
        let forged = || {
            Reason::ChannelMessage.because("the message was not made with this connection's secret")
        };
        let (mut body, mac) = message.split_last_chunk::<MAC_LEN>().ok_or_else(forged)?;
        let token = take_text(&mut body).ok_or_else(forged)?;
        let token_hash = crypto::sha256(token.as_bytes());
        constant_time::verify_slices_are_equal(self.mac(&token_hash, body).as_ref(), mac)
            .map_err(|_| forged())?;
        let (counter, attach) = parse(token, body).ok_or_else(|| {
            Reason::ChannelMessage.because(
                "the message is malformed or over a limit: use a proxy of the extension's version",
            )
        })?;
        // Postgres skips messages after an error, so the counter may jump.
        require(
            counter > self.counter,
            Reason::ChannelReplay,
            "the message was used before: each one needs a higher counter",
        )?;
        self.counter = counter;
        Ok(Received { attach, token_hash })
    }

    fn mac(&self, token_hash: &Hash, body: &[u8]) -> hmac::Tag {
        let mut mac = hmac::Context::with_key(&self.key);
        mac.update(token_hash);
        mac.update(body);
        mac.sign()
    }
}

fn parse<'a>(token: &'a str, body: &'a [u8]) -> Option<(u64, Attach<'a>)> {
    let (counter, mut rest) = body.split_first_chunk()?;
    let rest = &mut rest;
    let settings = |field: &&[u8]| field.len() <= crate::settings::MAX_LEN;
    let mut attach = Attach {
        token,
        may_request: take_text(rest)?,
        startup_settings: take(rest).filter(settings)?,
        session_settings: take(rest).filter(settings)?,
        proof: take_text(rest)?,
        approvals: Vec::new(),
    };
    while !rest.is_empty() && attach.approvals.len() < MAX_APPROVALS {
        attach.approvals.push(Approval { token: take_text(rest)?, digest: take_text(rest)? });
    }
    rest.is_empty().then_some((u64::from_be_bytes(*counter), attach))
}

fn put(out: &mut Vec<u8>, field: &[u8]) {
    out.extend((field.len() as u32).to_be_bytes());
    out.extend(field);
}

fn take<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, tail) = rest.split_first_chunk()?;
    let field;
    (field, *rest) = tail.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    Some(field)
}

fn take_text<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(take(rest)?).ok()
}
