//! Moves bytes between the sockets and the relay, in the client's own task.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep, timeout};

use super::quota::Share;
use super::registry::Registration;
use crate::database::Backend;
use crate::failure::{Cause, Failure};
use crate::relay::{Event, HIGH_WATER, Relay};
use crate::wire::Stream;

/// How long a client has to take its last bytes.
const FAREWELL: Duration = Duration::from_secs(5);

pub struct Client {
    pub relay: Relay,
    pub registration: Registration,
    share: Share,
    stream: Stream,
    state: State,
    /// Runs from the first time that this transaction's replies backed up.
    slow_reader: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// It has sent Terminate and closed its end. As in Postgres, what came before is carried out.
    Leaving,
    /// Only its transaction remains, to be rolled back.
    Gone,
}

pub enum Wakeup {
    Relay(Event),
    Cancel,
}

/// Why a session ends.
pub enum End {
    ClientLeft,
    Fatal(Failure),
}

impl Client {
    pub fn new(stream: Stream, relay: Relay, registration: Registration, share: Share) -> Self {
        Self { relay, registration, share, stream, state: State::Open, slow_reader: None }
    }

    /// Relays until there is something else to do. Neither direction ever waits for the other.
    pub fn poll_relay(
        &mut self,
        cx: &mut Context,
        mut backend: Option<&mut Backend>,
        patience: Duration,
    ) -> Poll<Result<Wakeup, End>> {
        loop {
            if let Some(event) = self.relay.advance(backend.as_mut().map(|b| &mut b.server))? {
                self.slow_reader = None;
                return Poll::Ready(Ok(Wakeup::Relay(event)));
            }
            let mut moved = self.write(cx)?;
            if let Some(backend) = &mut backend {
                moved |= exchange_with(backend, cx, !self.relay.output.is_full())?;
            }
            // What has been read is handled before the client's end can be seen.
            if !moved && !self.read(cx, HIGH_WATER)? {
                break;
            }
        }
        if self.state == State::Gone {
            return Poll::Pending;
        }
        self.registration.watch(cx, backend.is_none() && self.relay.is_at_rest())?;
        match backend {
            // The cancel is for the wait that follows.
            Some(backend) if backend.server.is_unwinding() => {}
            _ if self.registration.is_cancel_requested() => return Poll::Ready(Ok(Wakeup::Cancel)),
            Some(_) if self.relay.output.is_full() => self.bear_with_slow_reader(cx, patience)?,
            Some(_) => {}
            None => {
                self.relay.input.shrink();
                self.relay.output.shrink();
                self.share.hold(self.relay.memory())?;
            }
        }
        Poll::Pending
    }

    /// Waits without a backend. A cancel request fails `work`, and the client's leaving ends it.
    pub async fn wait<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Result<T, Failure>, End> {
        let mut work = pin!(work);
        poll_fn(|cx| self.poll_wait(cx, HIGH_WATER, work.as_mut())).await
    }

    /// The same for a wait that nothing outlasts the client in, and that has a notice to pass on.
    pub async fn wait_for_user<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
        mut notice: oneshot::Receiver<Failure>,
        read_ahead: usize,
    ) -> Result<Result<T, Failure>, End> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if !notice.is_terminated()
                && let Poll::Ready(Ok(notice)) = Pin::new(&mut notice).poll(cx)
            {
                self.relay.notice(&notice);
            }
            let outcome = self.poll_wait(cx, read_ahead, work.as_mut());
            if self.state == State::Open { outcome } else { Poll::Ready(Err(End::ClientLeft)) }
        })
        .await
    }

    /// Sends what is left, and has no more to do with the socket.
    pub async fn close(&mut self) {
        let farewell = async {
            self.stream.write_all(self.relay.output.ready()).await?;
            self.stream.shutdown().await
        };
        _ = timeout(FAREWELL, farewell).await;
        self.state = State::Gone;
    }

    fn poll_wait<T>(
        &mut self,
        cx: &mut Context,
        read_ahead: usize,
        work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> Poll<Result<Result<T, Failure>, End>> {
        while self.write(cx)? || self.read(cx, read_ahead)? {}
        self.registration.watch(cx, false)?;
        if self.registration.is_cancel_requested() {
            self.registration.cancel_done();
            let cancelled = Cause::Cancelled.because("canceling statement due to user request");
            return Poll::Ready(Ok(Err(cancelled)));
        }
        work.poll(cx).map(Ok)
    }

    /// Returns whether anything was written.
    fn write(&mut self, cx: &mut Context) -> Result<bool, End> {
        let ready = self.relay.output.ready();
        let len = match self.state {
            State::Gone => ready.len(),
            _ => write_some(&mut self.stream, cx, ready).map_err(|_| End::ClientLeft)?,
        };
        self.relay.output.written(len);
        Ok(len > 0)
    }

    /// Returns whether anything was read.
    fn read(&mut self, cx: &mut Context, ahead: usize) -> Result<bool, End> {
        if self.state != State::Open || !self.relay.wants_input(ahead) {
            return Ok(false);
        }
        match self.relay.input.poll_fill(&mut self.stream, cx) {
            Poll::Pending => Ok(false),
            Poll::Ready(Ok(1..)) => Ok(self.share.hold(self.relay.memory()).map(|()| true)?),
            Poll::Ready(_) if self.relay.said_goodbye() => {
                self.state = State::Leaving;
                Ok(false)
            }
            Poll::Ready(_) => Err(End::ClientLeft),
        }
    }

    /// The database's own deadline ends the backend, but behind unread replies we would not see it.
    fn bear_with_slow_reader(
        &mut self,
        cx: &mut Context,
        patience: Duration,
    ) -> Result<(), Failure> {
        match self.slow_reader.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx) {
            Poll::Pending => Ok(()),
            Poll::Ready(()) => Err(Cause::SlowReader.because(format_args!(
                "reading the result took more than {patience:?}: read faster, or ask for less"
            ))),
        }
    }
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}

/// Returns whether any bytes moved.
fn exchange_with(backend: &mut Backend, cx: &mut Context, may_read: bool) -> Result<bool, Failure> {
    let Backend { stream, server, .. } = backend;
    // After a failed write there is still the error to read that says why the backend went.
    let written = write_some(stream, cx, &server.output).unwrap_or(server.output.len());
    server.output.consume(written);
    match may_read.then(|| server.input.poll_fill(stream, cx)) {
        None | Some(Poll::Pending) => Ok(written > 0),
        Some(Poll::Ready(Ok(1..))) => Ok(true),
        Some(Poll::Ready(_)) => Err(Cause::DatabaseConnectionLost.because(
            "the database closed the connection: connect again, and see whether the last change took effect",
        )),
    }
}

/// As much as the stream takes without waiting. Flushing is for TLS, and is free without it.
fn write_some(stream: &mut Stream, cx: &mut Context, bytes: &[u8]) -> io::Result<usize> {
    let mut stream = Pin::new(stream);
    let written = match bytes {
        [] => Poll::Ready(0),
        _ => stream.as_mut().poll_write(cx, bytes)?,
    };
    _ = stream.poll_flush(cx)?;
    Ok(if let Poll::Ready(len) = written { len } else { 0 })
}
