//! What keeps an agent from asking until the user gives in.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pg_deputy_support::lock;

use crate::config;
use crate::database::UserId;
use crate::failure::{Cause, Failure};

const HOUR: Duration = Duration::from_secs(3600);

/// Each user's recent requests, from all agents.
#[derive(Default)]
pub struct Ledger(Mutex<HashMap<UserId, History>>);

#[derive(Default)]
struct History {
    pending: usize,
    asked_at: Vec<Instant>,
    /// The digest of each change that was denied, and when its pause ends.
    paused: Vec<(String, Instant)>,
}

/// A request that is pending until this is dropped.
pub struct Ticket<'a> {
    ledger: &'a Ledger,
    user: UserId,
}

impl Ledger {
    pub fn admit(
        &self,
        user: UserId,
        digest: &str,
        limits: &config::Approvals,
    ) -> Result<Ticket<'_>, Failure> {
        let (now, mut users) = (Instant::now(), lock(&self.0));
        let history = users.entry(user).or_default();
        history.forget_old(now);
        if let Some((_, until)) = history.paused.iter().find(|(denied, _)| denied == digest) {
            return Err(Cause::ApprovalPaused.because(format_args!(
                "the user has just denied this change, and is not asked about it again for {} s",
                (*until - now).as_secs() + 1
            )));
        }
        if history.pending >= limits.max_pending.get() {
            return Err(Cause::ApprovalLimit.because(format_args!(
                "the user has {} requests to answer already: wait for those",
                history.pending
            )));
        }
        if history.asked_at.len() >= limits.max_per_hour.get() {
            return Err(Cause::ApprovalLimit.because(format_args!(
                "the user has been asked {} times within an hour: try again later",
                history.asked_at.len()
            )));
        }
        history.pending += 1;
        history.asked_at.push(now);
        Ok(Ticket { ledger: self, user })
    }

    pub fn pending(&self) -> usize {
        lock(&self.0).values().map(|history| history.pending).sum()
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        lock(&self.0).retain(|_, history| {
            history.forget_old(now);
            history.pending + history.asked_at.len() + history.paused.len() > 0
        });
    }
}

impl History {
    fn forget_old(&mut self, now: Instant) {
        self.asked_at.retain(|at| now - *at < HOUR);
        self.paused.retain(|(_, until)| now < *until);
    }
}

impl Ticket<'_> {
    pub fn denied(&self, digest: &str, limits: &config::Approvals) {
        let pause = (digest.into(), Instant::now() + limits.denial_pause.0);
        lock(&self.ledger.0).entry(self.user).or_default().paused.push(pause);
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.ledger.0).entry(self.user).and_modify(|history| history.pending -= 1);
    }
}
