//! The limits on guessing an agent's secret, and on SQL that has us call the issuer.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pg_deputy_support::lock;

use crate::failure::{Cause, Failure};

const WINDOW: Duration = Duration::from_secs(60);
const MAX_SOURCES: usize = 100_000;
const MAX_RENEWALS: u8 = 20;

/// Counts by address and agent, so that one agent's bad config locks out no other.
#[derive(Default)]
pub struct FailedLogins(Mutex<HashMap<(IpAddr, String), (Instant, usize)>>);

impl FailedLogins {
    /// Runs `check` unless the source is over its limit. `agent` is empty for an unknown one.
    pub fn attempt<T>(
        &self,
        (address, agent): (IpAddr, &str),
        limit: usize,
        check: impl FnOnce() -> Option<T>,
    ) -> Result<T, Failure> {
        let (source, mut sources) = ((network(address), agent.to_owned()), lock(&self.0));
        let recent = sources.get(&source).copied().filter(|(since, _)| since.elapsed() < WINDOW);
        let (since, failures) = recent.unwrap_or_else(|| (Instant::now(), 0));
        if failures >= limit {
            return Err(Cause::TooManyFailedLogins.because(
                "too many logins from this address have failed: mend the agent's name and secret, \
                 and try again in a minute",
            ));
        }
        check().ok_or_else(|| {
            if sources.len() < MAX_SOURCES || sources.contains_key(&source) {
                sources.insert(source, (since, failures + 1));
            }
            Cause::AgentLoginFailed.because(
                "the agent's name, secret or certificate is wrong: the user is the agent's name, \
                 and the password is <agent secret>:<user token>",
            )
        })
    }

    pub fn sweep(&self) {
        lock(&self.0).retain(|_, (since, _)| since.elapsed() < WINDOW);
    }
}

/// One connection's uses of `SET deputy.token`.
#[derive(Default)]
pub struct Renewals(Option<(Instant, u8)>);

impl Renewals {
    pub fn admit(&mut self) -> Result<(), Failure> {
        let recent = self.0.filter(|(since, _)| since.elapsed() < WINDOW);
        let (since, count) = recent.unwrap_or_else(|| (Instant::now(), 0));
        if count >= MAX_RENEWALS {
            return Err(Cause::TooManyRenewals.because(
                "the token was renewed too often: renew it only when it is about to expire",
            ));
        }
        self.0 = Some((since, count + 1));
        Ok(())
    }
}

/// One IPv6 host has a whole /64 to choose from.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}
