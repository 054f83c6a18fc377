//! The ways in which a key is proved and a token attached.

use std::cell::RefCell;
use std::rc::Rc;

use pg_deputy_core::channel::{Channel, MAX_MESSAGE, Received};
use pg_deputy_core::crypto::{self, Hash};
use pg_deputy_core::proof::{self, ProvenKey, Request};
use pg_deputy_core::reason::{Reason, Refusal, require};
use pg_deputy_core::secret::Secret;

use crate::approvals::Presented;
use crate::audit::OrRefuse;
use crate::identity::Identity;
use crate::pg::{client, server};
use crate::session::{self, Tenure};
use crate::tokens::{self, Entry};
use crate::{config, handover, limits, statement};

thread_local! {
    static NONCE: RefCell<Option<String>> = const { RefCell::new(None) };
    /// The first key that was proved on this connection.
    static KEY: RefCell<Option<Rc<str>>> = const { RefCell::new(None) };
    static CHANNEL: RefCell<Option<Channel>> = const { RefCell::new(None) };
}

/// The key of this connection, from someone who has just shown that they hold it. Only this
/// module can make one, and an [`Identity`] cannot be made without.
pub struct Holder(Rc<str>);

impl Holder {
    pub fn thumbprint(&self) -> &str {
        &self.0
    }
}

pub fn nonce() -> String {
    NONCE.with_borrow_mut(|nonce| nonce.get_or_insert_with(random_id).clone())
}

pub fn has_channel() -> bool {
    CHANNEL.with_borrow(Option::is_some)
}

pub fn attach(token: &str, proof: &str) -> Result<(), Refusal> {
    let nonce = spend_nonce()?;
    require_no_identity()?;
    require(
        !statement::read_without_token(),
        Reason::AlreadyAttached,
        "this statement also uses a protected table: call deputy.attach in a statement of its own",
    )?;
    let hash = crypto::sha256(token.as_bytes());
    let (holder, proven) = prove(proof, proof::ATTACH, &nonce, Some(&hash))?;
    let may_request = proven.claim("may_request").unwrap_or_default();
    let identity = Identity::new(token, hash, tokens::verify(token, &hash)?, &holder, may_request)?;
    handover::to_direct_user();
    session::install(identity, Tenure::Transaction);
    Ok(())
}

pub fn approve(token: &str, proof: &str) -> Result<(), Refusal> {
    let nonce = spend_nonce()?;
    let identity = Identity::required("presenting an approval")?;
    let hash = crypto::sha256(token.as_bytes());
    let (_, proven) = prove(proof, proof::APPROVE, &nonce, Some(&hash))?;
    let digest = proven.claim("digest").ok_or_else(|| {
        Reason::ProofMalformed
            .because("the proof has no digest claim: copy it from the approval_required error")
    })?;
    let approval = Presented::new(token, digest);
    approval.check_holder(&identity)?;
    identity.present(approval)
}

pub fn open_channel(proof: &str) -> Result<Secret, Refusal> {
    let nonce = spend_nonce()?;
    require_no_identity()?;
    prove(proof, proof::CHANNEL, &nonce, None)?;
    let secret = Secret::new(random_id());
    CHANNEL.set(Some(Channel::new(&secret, &nonce)));
    Ok(secret)
}

/// Postgres is about to answer a Close, which on a channel may have a message behind it.
pub fn after_close() {
    if has_channel() {
        // The wait for the next byte must end too.
        limits::begin_work();
        client::with_copy_data(MAX_MESSAGE, |message| over_channel(message).or_refuse());
    }
}

fn over_channel(message: Option<&[u8]>) -> Result<(), Refusal> {
    let message = message.ok_or_else(|| {
        Reason::ChannelMessage.because("the message is cut short, or longer than 4 MiB")
    })?;
    require_no_identity()?;
    require(
        !server::is_in_transaction(),
        Reason::ChannelMessage,
        "a transaction is open: send the message when the backend has reported idle",
    )?;
    let Received { attach, token_hash: hash } =
        with_channel(|channel| channel.receive(message)).flatten()?;
    let admit = |entry: Option<Rc<Entry>>| {
        require_confined()?;
        let holder = match attach.proof {
            "" => KEY.with_borrow(Clone::clone).map(Holder).ok_or_else(no_channel)?,
            proof => {
                let nonce = with_channel(|channel| channel.last_nonce())?;
                prove(proof, proof::ATTACH, &nonce, Some(&hash))?.0
            }
        };
        let entry = entry.map_or_else(|| tokens::verify(attach.token, &hash), Ok)?;
        Identity::new(attach.token, hash, entry, &holder, attach.may_request)
    };
    server::catch_up();
    // A transaction would cost more than all the rest, and only the catalogs need one.
    let identity = match tokens::settled(attach.token, &hash)? {
        Some(entry) if attach.proof.is_empty() => admit(Some(entry)),
        entry => server::in_own_transaction(|| admit(entry)),
    }?;
    for approval in attach.approvals {
        identity.present(Presented::new(approval.token, approval.digest))?;
    }
    handover::to_client(attach.startup_settings, attach.session_settings)?;
    session::install(identity, Tenure::UntilIdle { committed: false });
    Ok(())
}

/// Any attempt spends the nonce, so that no proof is ever looked at twice.
fn spend_nonce() -> Result<String, Refusal> {
    let nonce = NONCE.take().unwrap_or_else(random_id);
    require_confined()?;
    require(
        !has_channel(),
        Reason::ChannelOnly,
        "this connection has a channel, and its identity comes only from the proxy: run your SQL without this call",
    )?;
    Ok(nonce)
}

fn prove(
    proof: &str,
    method: &str,
    nonce: &str,
    token_hash: Option<&Hash>,
) -> Result<(Holder, ProvenKey), Refusal> {
    let target = proof::database_target(&server::database_name());
    let proven = Request { method, target: &target, nonce: Some(nonce), token_hash }
        .verify(proof, server::now())?;
    let first =
        KEY.with_borrow_mut(|key| key.get_or_insert_with(|| proven.thumbprint().into()).clone());
    require(
        *first == *proven.thumbprint(),
        Reason::KeyMismatch,
        "another key was proved on this connection: open a new connection for this one",
    )?;
    Ok((Holder(first), proven))
}

fn require_confined() -> Result<(), Refusal> {
    require(
        session::is_confined(),
        Reason::RoleNotConfined,
        "only a confined session can use a token: preload pg_deputy, and log in as a member of deputy_agent that is no superuser",
    )?;
    config::required()?.check_role()
}

fn require_no_identity() -> Result<(), Refusal> {
    require(
        session::identity().is_none(),
        Reason::AlreadyAttached,
        "a token is attached already, and a transaction has only one: end the transaction first",
    )
}

fn with_channel<T>(work: impl FnOnce(&mut Channel) -> T) -> Result<T, Refusal> {
    CHANNEL.with_borrow_mut(|channel| channel.as_mut().map(work)).ok_or_else(no_channel)
}

fn no_channel() -> Refusal {
    Reason::ChannelMessage.because("this connection has no channel: call deputy.open_channel first")
}

/// From Postgres's generator. AWS-LC's takes tens of milliseconds to seed in each new backend.
fn random_id() -> String {
    crypto::encode(server::random_bytes())
}
