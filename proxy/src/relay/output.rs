//! What the client is sent, and the record of it that a second run must match.

use std::hash::{DefaultHasher, Hasher};

use super::HIGH_WATER;
use crate::wire::Buffer;

#[derive(Default)]
pub struct Output {
    buffer: Buffer,
    mode: Mode,
    /// Kept only while the transaction might run again.
    transcript: Option<Transcript>,
    hold: Option<Hold>,
}

/// The replies of one transaction, without notices and parameters.
#[derive(Clone, Default)]
pub struct Transcript {
    hasher: DefaultHasher,
    len: usize,
    /// The end of the last client's message that got any reply.
    pub reached: usize,
}

#[derive(Default)]
enum Mode {
    #[default]
    Live,
    /// The client has these replies from the first run.
    CatchingUp(Box<Transcript>),
    Diverged,
    Muted,
}

/// Replies that wait for the end of their group. If a challenge comes first the client has not
/// seen them, so those of the second run may differ.
struct Hold {
    from: usize,
    before: Transcript,
}

impl Output {
    /// The bytes that may be written now.
    pub fn ready(&self) -> &[u8] {
        &self.buffer[..self.hold.as_ref().map_or(self.buffer.len(), |hold| hold.from)]
    }

    pub fn written(&mut self, len: usize) {
        self.buffer.consume(len);
        if let Some(hold) = &mut self.hold {
            hold.from -= len;
        }
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= HIGH_WATER
    }

    pub(super) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub fn shrink(&mut self) {
        self.buffer.shrink();
    }

    /// Adds bytes that answer the client's message that ends at `origin`.
    pub(super) fn reply(&mut self, mut bytes: &[u8], origin: usize) {
        if let (Mode::CatchingUp(goal), Some(transcript)) = (&self.mode, &mut self.transcript) {
            let known;
            (known, bytes) = bytes.split_at(bytes.len().min(goal.len - transcript.len));
            transcript.add(known, origin);
            if transcript.len == goal.len {
                let same = transcript.hasher.finish() == goal.hasher.finish();
                self.mode = if same { Mode::Live } else { Mode::Diverged };
            }
        }
        if let (Mode::Live, Some(transcript)) = (&self.mode, &mut self.transcript) {
            transcript.add(bytes, origin);
        }
        self.aside(bytes);
    }

    /// Adds bytes that a second run need not repeat.
    pub(super) fn aside(&mut self, bytes: &[u8]) {
        if self.is_live() {
            self.buffer.push(bytes);
            if self.is_full() {
                self.release();
            }
        }
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.mode, Mode::Live)
    }

    pub(super) fn is_recording(&self) -> bool {
        self.transcript.is_some()
    }

    pub(super) fn has_diverged(&self) -> bool {
        matches!(self.mode, Mode::Diverged)
    }

    /// Whether the message at `cursor` is one that might commit, while the replies that the
    /// client has are not confirmed yet.
    pub(super) fn lags_behind(&self, cursor: usize) -> bool {
        matches!(&self.mode, Mode::CatchingUp(goal) if cursor >= goal.reached)
    }

    /// Starts a transcript. Replies are swallowed until it equals `delivered`.
    pub(super) fn record(&mut self, delivered: Option<&Transcript>) {
        self.transcript = Some(Transcript::default());
        if let Some(goal) = delivered.filter(|goal| goal.len > 0) {
            self.mode = Mode::CatchingUp(Box::new(goal.clone()));
        }
    }

    pub(super) fn hold(&mut self) {
        if let (Mode::Live, Some(before)) = (&self.mode, &self.transcript)
            && !self.is_full()
        {
            self.hold.get_or_insert(Hold { from: self.buffer.len(), before: before.clone() });
        }
    }

    pub(super) fn release(&mut self) {
        self.hold = None;
    }

    /// Sends nothing more. Returns the replies that were held, and the record of the others.
    pub(super) fn mute(&mut self) -> (Vec<u8>, Option<Transcript>) {
        self.mode = Mode::Muted;
        let transcript = self.transcript.take();
        match self.hold.take() {
            Some(hold) => (self.buffer.split_off(hold.from), Some(hold.before)),
            None => (Vec::new(), transcript),
        }
    }

    /// Goes back to sending everything and recording nothing.
    pub(super) fn reset(&mut self) {
        (self.mode, self.transcript, self.hold) = Default::default();
    }
}

impl Transcript {
    fn add(&mut self, bytes: &[u8], origin: usize) {
        self.hasher.write(bytes);
        self.len += bytes.len();
        if !bytes.is_empty() {
            self.reached = origin;
        }
    }
}
