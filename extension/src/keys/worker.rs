//! The one background worker, which keeps every database's issuers' keys fresh. It has no database
//! and writes nothing, so it serves on a standby too.

use std::thread::JoinHandle;
use std::time::Duration;

use pg_deputy_core::Time;
use pg_deputy_core::jwk::KeySet;
use pgrx::bgworkers::{
    BackgroundWorker, BackgroundWorkerBuilder, BgWorkerStartTime, SignalWakeFlags,
};

use super::fetch::Source;
use super::{MAX_AGE, REFRESH};
use crate::pg::server;
use crate::pg::shared::{self, KeySlot, Keys};

/// The least time between two fetches from one source, whatever tokens arrive, in seconds.
const SPACING: Time = 1.0;
/// The time until the next try after a failure.
const RETRY: Time = 3.0;

struct Fetch {
    source: String,
    began_at: Time,
    thread: JoinHandle<Result<KeySet, String>>,
}

pub fn register() {
    BackgroundWorkerBuilder::new("pg_deputy keys")
        .set_library("pg_deputy")
        .set_function("pg_deputy_keys_main")
        .enable_shmem_access(None)
        .set_start_time(BgWorkerStartTime::ConsistentState)
        .set_restart_time(Some(Duration::from_secs(1)))
        .load();
}

pub fn run() {
    let Some(keys) = shared::keys() else { return };
    BackgroundWorker::attach_signal_handlers(SignalWakeFlags::SIGHUP);
    server::exit_on_sigterm();
    keys.become_worker();
    let mut fetches: Vec<Fetch> = Vec::new();
    loop {
        if BackgroundWorker::sighup_received() {
            server::reload_config_file();
        }
        for fetch in fetches.extract_if(.., |fetch| fetch.thread.is_finished()) {
            finish(keys, fetch);
        }
        let now = server::now();
        let (due, wanted) = keys.with(|slots| survey(slots, now));
        for source in due {
            if !fetches.iter().any(|fetch| fetch.source == source) {
                fetches.extend(begin(source, now));
            }
        }
        server::wait(Duration::from_millis(if fetches.is_empty() && !wanted { 500 } else { 5 }));
    }
}

/// The sources to fetch now, and whether a backend is waiting for any.
fn survey(slots: &mut [KeySlot], now: Time) -> (Vec<String>, bool) {
    let (mut due, mut any_wanted) = (Vec::new(), false);
    for slot in slots.iter_mut().filter(|slot| slot.used_at > 0.0) {
        if now - slot.used_at > Time::from(MAX_AGE.get()) {
            slot.assign("");
            continue;
        }
        let wanted = slot.wanted_at > slot.tried_at;
        let refresh = Time::from(REFRESH.get().min(MAX_AGE.get() / 2)).max(SPACING);
        let interval = match () {
            () if wanted => SPACING,
            () if slot.error.get().is_empty() => refresh,
            () => RETRY.min(refresh),
        };
        // A clock that was set back must not stop the refreshing.
        if (now - slot.tried_at).abs() >= interval {
            due.push(slot.source.get().to_owned());
        }
        any_wanted |= wanted;
    }
    (due, any_wanted)
}

fn begin(source: String, began_at: Time) -> Option<Fetch> {
    let parsed = serde_json::from_str::<Source>(&source)
        .map_err(|_| "the issuer's name or URL is too long".to_owned());
    let thread = server::spawn(|| parsed?.fetch()).ok()?;
    Some(Fetch { source, began_at, thread })
}

fn finish(keys: &Keys, fetch: Fetch) {
    let fetched =
        fetch.thread.join().unwrap_or_else(|_| Err("the fetch failed unexpectedly".into()));
    let fetched = fetched.map(|set| set.to_json().to_string());
    let news = keys.with(|slots| {
        let slot = slots.iter_mut().find(|slot| slot.source.get() == fetch.source)?;
        slot.tried_at = fetch.began_at;
        let error = match fetched {
            Ok(json) if json.len() > slot.keys.capacity() => {
                "the keys take more than 128 KiB".into()
            }
            Ok(json) => {
                if slot.keys.get() != json {
                    slot.keys.set(&json);
                    slot.version = keys.next_version();
                }
                slot.fetched_at = fetch.began_at;
                String::new()
            }
            Err(error) => error,
        };
        let is_news = !error.is_empty() && slot.error.get().is_empty();
        slot.error.set(&error);
        is_news.then_some(error)
    });
    if let Some(error) = news {
        pgrx::warning!("pg_deputy cannot fetch an issuer's keys, and will keep trying: {error}");
    }
}
