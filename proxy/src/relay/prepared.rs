//! The prepared statements on one backend, which its clients share.

use std::sync::Arc;

use foldhash::HashMap;
use pg_deputy_core::crypto::Hash;

use super::client::{ClientSettings, Statement};

/// The most SQL text that a backend keeps prepared, besides its newest statement.
const MAX_BYTES: usize = 16 << 20;

/// A statement's name on the backend. A client never chooses one, so it cannot reach another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Unnamed,
    Numbered(u64),
}

pub struct Prepared {
    capacity: usize,
    shared: HashMap<Key, Entry>,
    bytes: usize,
    /// Held by identity, so only the client that parsed it can use it.
    unnamed: Option<Arc<Statement>>,
    /// Still on the backend, and to be closed ahead of the next Parse.
    retired: Vec<Slot>,
    /// Numbers the statements, and orders their uses.
    clock: u64,
}

/// The statement's hash and that of the settings: they decide what its literals mean.
type Key = (Hash, Hash);

struct Entry {
    number: u64,
    statement: Arc<Statement>,
    last_used: u64,
}

impl Prepared {
    pub fn new(capacity: usize) -> Self {
        let (shared, retired) = Default::default();
        Self { capacity, shared, bytes: 0, unnamed: None, retired, clock: 0 }
    }

    /// Where the backend has the text of `statement`, and the Parse that put it there.
    pub fn find(
        &mut self,
        statement: &Statement,
        settings: &ClientSettings,
    ) -> Option<(Slot, &Statement)> {
        if statement.name.is_empty() {
            let held = self.unnamed.as_deref()?;
            let is_own = Arc::ptr_eq(&held.definition, &statement.definition);
            return is_own.then_some((Slot::Unnamed, held));
        }
        self.clock += 1;
        let entry = self.shared.get_mut(&(statement.hash(), settings.hash))?;
        entry.last_used = self.clock;
        Some((Slot::Numbered(entry.number), &entry.statement))
    }

    /// Makes room for a statement that is about to be parsed.
    pub fn insert(&mut self, statement: Arc<Statement>, settings: &ClientSettings) -> Slot {
        if statement.name.is_empty() {
            self.unnamed = Some(statement);
            return Slot::Unnamed;
        }
        let key = (statement.hash(), settings.hash);
        self.retire(&key);
        while self.shared.len() >= self.capacity || self.bytes > MAX_BYTES {
            let oldest = self.shared.iter().min_by_key(|(_, entry)| entry.last_used);
            let Some((&oldest, _)) = oldest else { break };
            self.retire(&oldest);
        }
        self.clock += 1;
        self.bytes += statement.definition.len();
        self.shared.insert(key, Entry { number: self.clock, statement, last_used: self.clock });
        Slot::Numbered(self.clock)
    }

    /// Postgres refused or skipped the Parse for `slot`, and so each later one too.
    pub fn parse_failed(&mut self, slot: Slot) {
        if let Slot::Numbered(number) = slot {
            self.retire_since(number - 1);
        }
    }

    pub fn forget_unnamed(&mut self) {
        self.unnamed = None;
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Stops sharing what was parsed after `clock`.
    pub fn retire_since(&mut self, clock: u64) {
        let recent = self.shared.iter().filter(|(_, entry)| entry.number > clock);
        for key in recent.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.retire(&key);
        }
    }

    pub fn next_to_close(&mut self) -> Option<Slot> {
        self.retired.pop()
    }

    /// Postgres skipped the Close.
    pub fn close_later(&mut self, slot: Slot) {
        self.retired.push(slot);
    }

    fn retire(&mut self, key: &Key) {
        if let Some(entry) = self.shared.remove(key) {
            self.bytes -= entry.statement.definition.len();
            self.retired.push(Slot::Numbered(entry.number));
        }
    }
}

impl Slot {
    pub fn name(self) -> Name {
        let mut name = Name { bytes: [0; Name::CAPACITY], len: 0 };
        if let Self::Numbered(number) = self {
            for part in ["pg_deputy_", itoa::Buffer::new().format(number)] {
                name.bytes[name.len..][..part.len()].copy_from_slice(part.as_bytes());
                name.len += part.len();
            }
        }
        name
    }
}

/// The text of a [`Slot`], on the stack.
pub struct Name {
    bytes: [u8; Self::CAPACITY],
    len: usize,
}

impl Name {
    const CAPACITY: usize = 32;
}

impl std::ops::Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}
