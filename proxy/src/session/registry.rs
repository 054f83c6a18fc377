//! The clients that are logged in, so that a cancel request or a drain can reach them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Context;

use atomic_waker::AtomicWaker;
use pg_deputy_core::crypto;
use pg_deputy_support::lock;
use tokio::sync::Notify;

use crate::failure::{Cause, Failure};
use crate::wire::startup::PROTOCOL_3_2;

type ProcessId = [u8; 4];

#[derive(Clone, Default)]
pub struct Registry(Arc<Shared>);

#[derive(Default)]
struct Shared {
    clients: Mutex<HashMap<ProcessId, Arc<Handle>>>,
    draining: AtomicBool,
    stopping: AtomicBool,
}

#[derive(Default)]
struct Handle {
    /// The body of BackendKeyData. It is the proxy's own, and says nothing of any backend.
    key: Vec<u8>,
    waker: AtomicWaker,
    cancel_requested: AtomicBool,
    cancel_done: Notify,
}

/// One client's place in the registry, until it is dropped.
pub struct Registration {
    registry: Registry,
    id: ProcessId,
    handle: Arc<Handle>,
}

impl Registry {
    pub fn register(&self, version: i32, max_clients: usize) -> Result<Registration, Failure> {
        let mut clients = lock(&self.0.clients);
        if self.is_draining() {
            return Err(shutting_down());
        }
        if clients.len() >= max_clients {
            return Err(Cause::TooManyClients.because(format_args!(
                "the proxy has its {max_clients} clients: close some, or raise limits.max_clients"
            )));
        }
        let random = || crypto::sha256(crypto::random_id().as_bytes());
        let id = loop {
            let [a, b, c, d, ..] = random();
            // Drivers expect a positive number.
            let id = [a >> 1 | 1, b, c, d];
            if !clients.contains_key(&id) {
                break id;
            }
        };
        let secret_len = if version >= PROTOCOL_3_2 { 32 } else { 4 };
        let key = [&id, &random()[..secret_len]].concat();
        let handle = Arc::new(Handle { key, ..Handle::default() });
        clients.insert(id, handle.clone());
        Ok(Registration { registry: self.clone(), id, handle })
    }

    /// Returns when the session has acted, so that the client's next statement is safe from it.
    pub async fn cancel(&self, key: &[u8]) {
        let handle =
            key.first_chunk().and_then(|id| lock(&self.0.clients).get::<ProcessId>(id).cloned());
        if let Some(handle) = handle.filter(|handle| crypto::secrets_match(&handle.key, key)) {
            let done = handle.cancel_done.notified();
            handle.cancel_requested.store(true, Ordering::SeqCst);
            handle.waker.wake();
            done.await;
        }
    }

    /// Each client leaves when it is between transactions.
    pub fn drain(&self) {
        self.raise(&self.0.draining);
    }

    /// Each client leaves now.
    pub fn stop(&self) {
        self.raise(&self.0.stopping);
    }

    pub fn is_draining(&self) -> bool {
        self.0.draining.load(Ordering::SeqCst)
    }

    pub fn count(&self) -> usize {
        lock(&self.0.clients).len()
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Ordering::SeqCst);
        lock(&self.0.clients).values().for_each(|handle| handle.waker.wake());
    }
}

impl Registration {
    pub fn key(&self) -> &[u8] {
        &self.handle.key
    }

    /// Has the task woken by a cancel request or a drain. Fails if the client must leave.
    pub fn watch(&self, cx: &Context, is_at_rest: bool) -> Result<(), Failure> {
        self.handle.waker.register(cx.waker());
        let shared = &self.registry.0;
        let flag = if is_at_rest { &shared.draining } else { &shared.stopping };
        if flag.load(Ordering::SeqCst) { Err(shutting_down()) } else { Ok(()) }
    }

    pub fn is_cancel_requested(&self) -> bool {
        self.handle.cancel_requested.load(Ordering::SeqCst)
    }

    pub fn cancel_done(&self) {
        self.handle.cancel_requested.store(false, Ordering::SeqCst);
        self.handle.cancel_done.notify_waiters();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.registry.0.clients).remove(&self.id);
        self.cancel_done();
    }
}

fn shutting_down() -> Failure {
    Cause::ShuttingDown.because("the proxy is shutting down: connect again")
}
