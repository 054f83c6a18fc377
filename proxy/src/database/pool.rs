//! The backends of one agent key.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pg_deputy_core::key::SigningKey;
use pg_deputy_support::lock;
use tokio::sync::oneshot;

use super::queue::{Queue, UserId};
use super::{Backend, Connector};
use crate::config::database_url::Target;
use crate::failure::{Cause, Failure};
use crate::metrics::METRICS;

pub struct Pool {
    key: Arc<SigningKey>,
    target: Target,
    state: Mutex<State>,
}

pub struct PoolSettings {
    pub connector: Arc<Connector>,
    pub size: usize,
    pub per_user: usize,
    pub max_waiting: usize,
    pub wait_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_lifetime: Duration,
    pub statements: usize,
}

struct State {
    settings: Arc<PoolSettings>,
    /// The last to be used is the next, so that few backends stay warm and the others time out.
    #[expect(clippy::vec_box, reason = "a backend changes hands as a pointer")]
    idle: Vec<Box<Backend>>,
    queue: Queue<oneshot::Sender<Slot>>,
    closed: bool,
}

/// A backend that one client has to itself. Dropping it closes the backend.
pub struct Lease {
    pub backend: Box<Backend>,
    slot: Slot,
}

/// The right to one backend. Connections are opened only under a slot, so slots bound them.
struct Slot {
    pool: Option<Arc<Pool>>,
    user: UserId,
}

impl Pool {
    pub fn new(key: Arc<SigningKey>, target: Target, settings: Arc<PoolSettings>) -> Arc<Self> {
        let queue = Queue::new(settings.size, settings.per_user);
        let state = Mutex::new(State { settings, idle: Vec::new(), queue, closed: false });
        Arc::new(Self { key, target, state })
    }

    /// A lease that needs no waiting and no new connection.
    pub fn try_lease(self: &Arc<Self>, user: UserId) -> Option<Lease> {
        let mut state = lock(&self.state);
        let backend = state.take_idle()?;
        if !state.queue.try_take(user) {
            state.idle.push(backend);
            return None;
        }
        Some(Lease { backend, slot: self.slot(user) })
    }

    pub async fn lease(self: &Arc<Self>, user: UserId) -> Result<Lease, Failure> {
        let slot = self.wait_for_slot(user).await?;
        let idle = lock(&self.state).take_idle();
        let backend = match idle {
            Some(backend) => backend,
            None => Box::pin(self.open()).await.map_err(|error| {
                tracing::error!(error, "cannot connect to the database");
                Cause::DatabaseUnavailable.because(
                    "the proxy cannot reach the database: try again; its log and `pg-deputy check` say why",
                )
            })?,
        };
        Ok(Lease { backend, slot })
    }

    /// A backend outside the pool's count.
    pub async fn open(&self) -> Result<Box<Backend>, String> {
        let settings = lock(&self.state).settings.clone();
        let backend =
            Backend::open(&settings.connector, self.target, &self.key, settings.statements);
        backend.await.inspect(|_| _ = METRICS.backends_opened.inc())
    }

    /// Whether a transaction would get a backend. One that is busy is taken to be alive.
    pub async fn is_ready(self: &Arc<Self>) -> bool {
        let is_full = {
            let state = lock(&self.state);
            state.queue.held() >= state.settings.size
        };
        is_full || self.lease(UserId::default()).await.map(Lease::release).is_ok()
    }

    pub fn configure(self: &Arc<Self>, settings: Arc<PoolSettings>) {
        let mut state = lock(&self.state);
        if settings.size < state.settings.size {
            let room = settings.size.saturating_sub(state.queue.held());
            state.idle.truncate(room);
        }
        state.queue.resize(settings.size, settings.per_user);
        state.settings = settings;
        self.serve(&mut state);
    }

    /// Keeps no idle backend from now on.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.idle.clear();
    }

    /// Closes the idle backends that are dead, old or unused.
    pub fn sweep(&self) {
        let State { settings, idle, .. } = &mut *lock(&self.state);
        idle.retain_mut(|backend| {
            backend.idle_since.elapsed() < settings.idle_timeout
                && backend.opened_at.elapsed() < settings.max_lifetime
                && backend.is_alive()
        });
    }

    /// How many backends are busy and idle, and how many clients wait.
    pub fn counts(&self) -> (usize, usize, usize) {
        let state = lock(&self.state);
        (state.queue.held(), state.idle.len(), state.queue.waiting())
    }

    async fn wait_for_slot(self: &Arc<Self>, user: UserId) -> Result<Slot, Failure> {
        let (mut waiter, limit) = {
            let State { settings, queue, .. } = &mut *lock(&self.state);
            if queue.try_take(user) {
                return Ok(self.slot(user));
            }
            // A user who has filled the queue must not shut out the others.
            if queue.waiting() >= settings.max_waiting && queue.knows(user) {
                return Err(Cause::PoolQueueFull
                    .because("too many transactions are waiting for a backend: try again later"));
            }
            let (sender, receiver) = oneshot::channel();
            queue.wait(user, sender);
            (Waiter { pool: self, user, receiver }, settings.wait_timeout)
        };
        let slot = tokio::time::timeout(limit, &mut waiter.receiver).await;
        slot.ok().and_then(Result::ok).ok_or_else(|| {
            Cause::PoolTimeout.because(format_args!(
                "no backend was free for this user within {limit:?}: end the user's open \
                 transactions, try again, or raise database.pool_size"
            ))
        })
    }

    fn slot(self: &Arc<Self>, user: UserId) -> Slot {
        Slot { pool: Some(self.clone()), user }
    }

    fn serve(self: &Arc<Self>, state: &mut State) {
        while let Some((user, waiter)) = state.queue.serve() {
            if let Err(mut unwanted) = waiter.send(self.slot(user)) {
                // Its drop would take the lock that we hold.
                unwanted.pool = None;
                state.queue.give_back(user);
            }
        }
    }
}

impl State {
    fn take_idle(&mut self) -> Option<Box<Backend>> {
        std::iter::from_fn(|| self.idle.pop()).find_map(|mut idle| idle.is_alive().then_some(idle))
    }
}

impl Lease {
    /// Gives back a backend that has reported idle.
    pub fn release(self) {
        let Self { mut backend, mut slot } = self;
        backend.idle_since = Instant::now();
        backend.server.input.shrink_for_streaming();
        backend.server.output.shrink_for_streaming();
        let is_fit = !backend.in_doubt && backend.server.is_reusable();
        slot.give_back(is_fit.then_some(backend));
    }

    pub async fn close(self) {
        self.backend.close().await;
    }
}

impl Slot {
    fn give_back(&mut self, backend: Option<Box<Backend>>) {
        let Some(pool) = self.pool.take() else { return };
        let mut state = lock(&pool.state);
        let lifetime = state.settings.max_lifetime;
        let is_young = |backend: &Backend| backend.idle_since - backend.opened_at < lifetime;
        let has_room = !state.closed && state.queue.held() <= state.settings.size;
        let kept = backend.filter(|backend| has_room && is_young(backend));
        state.idle.extend(kept);
        state.queue.give_back(self.user);
        pool.serve(&mut state);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.give_back(None);
    }
}

/// Leaves the queue when its client stops waiting.
struct Waiter<'a> {
    pool: &'a Pool,
    user: UserId,
    receiver: oneshot::Receiver<Slot>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() {
            self.receiver.close();
            lock(&self.pool.state).queue.leave(self.user, oneshot::Sender::is_closed);
        }
    }
}
