//! What one user's clients may take of the proxy together, so that none can shut out the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pg_deputy_support::lock;

use crate::config::Limits;
use crate::database::UserId;
use crate::failure::{Cause, Failure};

/// Memory is counted in these steps, so an ordinary client never takes the lock for it.
const STEP: usize = 64 * 1024;

#[derive(Clone, Default)]
pub struct Quotas(Arc<Mutex<HashMap<UserId, Usage>>>);

#[derive(Default)]
struct Usage {
    clients: usize,
    bytes: usize,
}

/// One client's part of its user's quota, until it is dropped.
pub struct Share {
    quotas: Quotas,
    user: UserId,
    bytes: usize,
    most_bytes: usize,
}

impl Quotas {
    pub fn admit(&self, user: UserId, limits: &Limits) -> Result<Share, Failure> {
        let (mut users, most) = (lock(&self.0), limits.clients_per_user.get());
        let usage = users.entry(user).or_default();
        if usage.clients >= most {
            return Err(Cause::TooManyClients.because(format_args!(
                "this user has {most} clients: close some, or raise limits.clients_per_user"
            )));
        }
        usage.clients += 1;
        Ok(Share { quotas: self.clone(), user, bytes: 0, most_bytes: limits.memory_per_user() })
    }
}

impl Share {
    /// Notes what the client holds now. Only one that has grown can be refused.
    pub fn hold(&mut self, bytes: usize) -> Result<(), Failure> {
        let bytes = bytes - bytes % STEP;
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return Ok(());
        }
        let mut users = lock(&self.quotas.0);
        let usage = users.entry(self.user).or_default();
        usage.bytes = usage.bytes - before + bytes;
        if bytes > before && usage.bytes > self.most_bytes {
            return Err(Cause::TooMuchMemory.because(format_args!(
                "this user's clients hold over {} bytes of messages and prepared statements: \
                 send less at a time, or raise limits.memory_per_user",
                self.most_bytes
            )));
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut users = lock(&self.quotas.0);
        if let Some(Usage { clients: clients @ 2.., bytes }) = users.remove(&self.user) {
            users.insert(self.user, Usage { clients: clients - 1, bytes: bytes - self.bytes });
        }
    }
}
