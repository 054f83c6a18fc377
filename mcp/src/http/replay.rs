//! Remembers DPoP proofs for as long as they could be accepted, so that each works once.

use std::collections::{HashMap, HashSet, VecDeque};

use pg_deputy_core::crypto::{Hash, sha256};
use pg_deputy_core::{Time, proof};

/// A proof may be dated `MAX_AGE` ahead, and is then good for `MAX_AGE` more.
const MEMORY: Time = 2.0 * proof::MAX_AGE;

pub const MAX_PER_USER: usize = 10_000;
const MAX: usize = 1_000_000;

#[derive(Default)]
pub struct SeenProofs {
    ids: HashSet<Hash>,
    /// Time seen, proof and user, oldest first.
    order: VecDeque<(Time, Hash, Hash)>,
    per_user: HashMap<Hash, usize>,
}

#[derive(Debug, PartialEq)]
pub enum Refused {
    Replay,
    /// Forgetting early would let a replay in, so new proofs must wait.
    Full,
}

impl SeenProofs {
    pub fn spend(&mut self, user: &str, key: &str, id: &str, now: Time) -> Result<(), Refused> {
        self.forget(now);
        let (user, id) = (sha256(user.as_bytes()), sha256(format!("{key}.{id}").as_bytes()));
        if self.ids.contains(&id) {
            return Err(Refused::Replay);
        }
        if self.ids.len() >= MAX || self.per_user.get(&user) >= Some(&MAX_PER_USER) {
            return Err(Refused::Full);
        }
        *self.per_user.entry(user).or_default() += 1;
        self.ids.insert(id);
        self.order.push_back((now, id, user));
        Ok(())
    }

    fn forget(&mut self, now: Time) {
        while let Some((_, id, user)) = self.order.pop_front_if(|(seen, ..)| *seen + MEMORY < now) {
            self.ids.remove(&id);
            if let Some(count) = self.per_user.remove(&user).filter(|count| *count > 1) {
                self.per_user.insert(user, count - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_is_remembered_while_it_could_be_accepted_and_no_longer() {
        let mut seen = SeenProofs::default();
        assert_eq!(seen.spend("alice", "key", "1", 0.0), Ok(()));
        assert_eq!(seen.spend("alice", "key", "1", MEMORY), Err(Refused::Replay));
        assert_eq!(seen.spend("bob", "other key", "1", MEMORY), Ok(()));
        seen.forget(3.0 * MEMORY);
        assert!(seen.ids.is_empty() && seen.order.is_empty() && seen.per_user.is_empty());
    }

    #[test]
    fn a_flood_stops_only_its_own_user_and_frees_no_old_proof() {
        let mut seen = SeenProofs::default();
        (0..MAX_PER_USER).for_each(|id| seen.spend("alice", "key", &id.to_string(), 0.0).unwrap());
        assert_eq!(seen.spend("alice", "key", "more", 1.0), Err(Refused::Full));
        assert_eq!(seen.spend("alice", "key", "0", 1.0), Err(Refused::Replay));
        assert_eq!(seen.spend("bob", "key", "more", 1.0), Ok(()));
    }
}
