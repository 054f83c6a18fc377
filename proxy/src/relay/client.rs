//! What belongs to a client, whichever backend serves it.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use pg_deputy_core::crypto::{self, Hash};

use super::sql::Kind;
use crate::wire::Fields;

/// Postgres tells statements apart by this many bytes of their names.
const NAME_LEN: usize = 63;

pub const IDLE: u8 = b'I';
pub const ABORTED: u8 = b'E';

/// Cheap to clone, so that a transaction can be run again from its start.
#[derive(Clone)]
pub struct ClientState {
    /// The last transaction status that the client was given.
    pub status: u8,
    pub settings: Arc<ClientSettings>,
    named: Arc<HashMap<Arc<[u8]>, Arc<Statement>>>,
    named_bytes: usize,
    unnamed: Option<Arc<Statement>>,
}

/// Both parts are opaque here: the extension applies them.
pub struct ClientSettings {
    pub startup: Vec<u8>,
    pub session: Vec<u8>,
    pub hash: Hash,
}

/// The outcome of one Parse.
pub struct Statement {
    pub name: Arc<[u8]>,
    /// The SQL and the parameters' types.
    pub definition: Arc<[u8]>,
    pub kind: Kind,
    /// A hash of what must be the same if it is parsed again: the parameters and columns that
    /// Postgres described, and the encoding if that matters.
    pub shape: OnceLock<u64>,
    hash: OnceLock<Hash>,
}

impl ClientState {
    pub fn new(startup_settings: Vec<u8>) -> Self {
        Self {
            status: IDLE,
            settings: ClientSettings::new(startup_settings, Vec::new()),
            named: Arc::default(),
            named_bytes: 0,
            unnamed: None,
        }
    }

    pub fn set_session_settings(&mut self, session: Vec<u8>) {
        self.settings = ClientSettings::new(self.settings.startup.clone(), session);
    }

    pub fn statement(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(significant(name)) }
    }

    /// Returns the statement that had this name before.
    pub fn define(&mut self, statement: Arc<Statement>) -> Option<Arc<Statement>> {
        if statement.name.is_empty() {
            return self.unnamed.replace(statement);
        }
        let previous = self.forget(&statement.name);
        self.named_bytes += statement.definition.len();
        Arc::make_mut(&mut self.named).insert(statement.name.clone(), statement);
        previous
    }

    pub fn forget(&mut self, name: &[u8]) -> Option<Arc<Statement>> {
        if name.is_empty() {
            return self.unnamed.take();
        }
        self.named_bytes -= self.statement(name)?.definition.len();
        Arc::make_mut(&mut self.named).remove(significant(name))
    }

    pub fn forget_all_named(&mut self) {
        (self.named, self.named_bytes) = Default::default();
    }

    /// About what its statements take.
    pub fn memory(&self) -> usize {
        let unnamed = self.unnamed.as_ref().map_or(0, |unnamed| unnamed.definition.len());
        self.named_bytes + self.named.len() * 2 * size_of::<Statement>() + unnamed
    }

    /// How many named statements there are, and their size.
    pub fn usage(&self) -> (usize, usize) {
        (self.named.len(), self.named_bytes)
    }
}

impl ClientSettings {
    fn new(startup: Vec<u8>, session: Vec<u8>) -> Arc<Self> {
        let hash = crypto::sha256(&[&crypto::sha256(&startup), session.as_slice()].concat());
        Arc::new(Self { startup, session, hash })
    }
}

impl Statement {
    pub fn new(name: &[u8], definition: &[u8], kind: Kind) -> Arc<Self> {
        let name = if name.is_empty() { Arc::default() } else { significant(name).into() };
        let (shape, hash) = Default::default();
        Arc::new(Self { name, definition: definition.into(), kind, shape, hash })
    }

    /// The same text, to be parsed again. Its shape may turn out another.
    pub fn again(&self) -> Arc<Self> {
        Arc::new(Self {
            name: self.name.clone(),
            definition: self.definition.clone(),
            kind: self.kind,
            shape: OnceLock::new(),
            hash: self.hash.clone(),
        })
    }

    pub fn hash(&self) -> Hash {
        *self.hash.get_or_init(|| crypto::sha256(&self.definition))
    }

    pub fn depends_on_encoding(&self) -> bool {
        !Fields(&self.definition).text().unwrap_or_default().is_ascii()
    }

    pub fn has_shape_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.shape.get().is_some_and(|s| Some(s) == other.shape.get())
    }
}

fn significant(name: &[u8]) -> &[u8] {
    &name[..name.len().min(NAME_LEN)]
}
