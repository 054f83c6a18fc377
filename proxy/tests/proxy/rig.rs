//! A relay between a scripted client and model backends. It plays the session's part.

use pg_deputy_proxy::failure::Failure;
use pg_deputy_proxy::relay::{Event, Interruption, Limits, Relay, Server};
use pg_deputy_proxy::wire::{Frame, build};

use crate::model::{BAD_TOKEN, Model};

pub const LIMITS: Limits =
    Limits { max_message: 1 << 20, statements: 100, statement_bytes: 1 << 20, replay: 1 << 20 };

/// The shared statements that a backend keeps.
pub const CAPACITY: usize = 2;

pub struct Rig {
    pub relay: Relay,
    pub backends: Vec<(Server, Model)>,
    /// The user's answer to each request.
    pub approves: bool,
    pub requests: usize,
    /// How many of the next attaches fail, and whether the session then tries again.
    pub bad_attaches: (usize, bool),
    /// The most bytes that move at a time.
    pub chunk: usize,
    /// Each transaction goes to the next backend.
    leases: usize,
    leased: bool,
    approvals: u8,
}

impl Rig {
    pub fn new(limits: Limits) -> Self {
        let backend = |seed| (Server::new(Default::default(), CAPACITY), Model::behind_relay(seed));
        let mut rig = Self {
            relay: Relay::new(limits, Vec::new(), b""),
            backends: (1..=2).map(backend).collect(),
            approves: true,
            requests: 0,
            bad_attaches: (0, false),
            chunk: usize::MAX,
            leases: 0,
            leased: false,
            approvals: 0,
        };
        assert_eq!(rig.send(""), "Z(I)");
        rig
    }

    pub fn committed(&self) -> usize {
        self.backends.iter().map(|(_, model)| model.committed).sum()
    }

    pub fn holds_a_backend(&self) -> bool {
        self.leased
    }

    /// Sends the messages of a [`script`], and returns the [`summary`] of all that comes back.
    pub fn send(&mut self, messages: &str) -> String {
        summary(&self.send_bytes(&script(messages)).unwrap())
    }

    pub fn send_bytes(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut received = Vec::new();
        loop {
            let (server, model) = &mut self.backends[self.leases % 2];
            if let Some(event) = self.relay.advance(self.leased.then_some(&mut *server))? {
                let is_last = matches!(event, Event::Interrupted(Interruption::Abandoned));
                self.answer(event);
                if is_last {
                    return Ok(received);
                }
                continue;
            }
            let sent = bytes.split_off(..bytes.len().min(self.chunk)).unwrap();
            self.relay.input.push(sent);
            let written = server.output.len().min(self.chunk);
            model.receive(&server.output[..written]);
            server.output.consume(written);
            // Rows are many, and move in larger pieces.
            let read = model.flushed.len().min(self.chunk.max(model.flushed.len() / 3));
            server.input.tail().extend(model.flushed.drain(..read));
            let delivered = self.relay.output.ready().len();
            received.extend(self.relay.output.ready());
            self.relay.output.written(delivered);
            if sent.len() + written + read + delivered == 0 {
                return Ok(received);
            }
        }
    }

    /// The client hangs up. Returns whether its backend could be kept.
    pub fn abandon(&mut self) -> bool {
        let server = &mut self.backends[self.leases % 2].0;
        if self.leased && self.relay.abandon(server) {
            assert_eq!(self.send(""), "");
        }
        !self.leased
    }

    fn answer(&mut self, event: Event) {
        if let Event::NeedBackend = event {
            self.leases += 1;
            self.leased = true;
            let parameter = if self.bad_attaches.0 > 0 { BAD_TOKEN } else { self.approvals };
            self.bad_attaches.0 = self.bad_attaches.0.saturating_sub(1);
            let server = &mut self.backends[self.leases % 2].0;
            return self.relay.begin(server, true, |_, out| out.push(parameter));
        }
        if let Event::Renew(_) = event {
            return self.relay.renewed(Ok(()));
        }
        let (server, model) = &self.backends[self.leases % 2];
        assert!(model.is_idle() && server.is_reusable(), "a backend went back in use");
        self.leased = false;
        let failure = match event {
            Event::Interrupted(Interruption::AttachFailed(_)) if self.bad_attaches.1 => {
                return assert!(self.relay.rerun());
            }
            Event::Interrupted(Interruption::AttachFailed(error)) => error,
            Event::Interrupted(Interruption::Challenged(challenge, error)) => {
                self.requests += 1;
                self.approvals += 1;
                match self.approves {
                    true if !challenge.committed && self.relay.rerun() => return,
                    true => Failure::like_postgres("40001", b"again"),
                    false => error,
                }
            }
            Event::Interrupted(Interruption::Diverged) => Failure::like_postgres("40001", b"again"),
            _ => return self.approvals = 0,
        };
        self.approvals = 0;
        self.relay.fail(&failure);
    }
}

/// What the model answers by itself, and how many writes it commits.
pub fn direct(bursts: &[String]) -> (String, usize) {
    let mut model = Model::default();
    model.receive(&script(&format!("{}, S", bursts.join(","))));
    (summary(&model.flushed), model.committed)
}

pub fn relayed(rig: &mut Rig, bursts: &[String]) -> (String, usize) {
    let bursts = bursts.iter().map(String::as_str).chain(["S"]);
    let replies: Vec<u8> =
        bursts.flat_map(|burst| rig.send_bytes(&script(burst)).unwrap()).collect();
    (summary(&replies), rig.committed())
}

/// Messages separated by commas: `Q sql`, `P name=sql`, `B name`, `D name`, `C name`, `E`, `H`,
/// `S`, and `X sql` for Parse, Bind and Execute.
pub fn script(messages: &str) -> Vec<u8> {
    let mut out = Vec::new();
    for message in messages.split(',').map(str::trim).filter(|message| !message.is_empty()) {
        let (tag, rest) = (message.as_bytes()[0], message[1..].trim());
        match tag {
            b'Q' => build::query(&mut out, rest),
            b'P' => {
                let (name, sql) = rest.split_once('=').unwrap();
                build::parse(&mut out, name.as_bytes(), &build::definition(sql));
            }
            b'B' => build::frame(&mut out, tag, |out| {
                out.extend(format!("\0{rest}\0\0\0\0\0\0\0").bytes())
            }),
            b'D' => build::describe(&mut out, rest.as_bytes()),
            b'C' => build::close(&mut out, rest.as_bytes()),
            b'E' => build::frame(&mut out, tag, |out| out.extend([0; 5])),
            b'X' => out.extend(script(&format!("P ={rest}, B, E"))),
            _ => build::frame(&mut out, tag, |_| {}),
        }
    }
    out
}

/// Each reply's tag, with the SQLSTATE of an error, the statement that completed, and the status.
pub fn summary(mut replies: &[u8]) -> String {
    let mut summary = String::new();
    while let Some(frame) = Frame::parse(replies, usize::MAX).unwrap() {
        replies = &replies[frame.raw.len()..];
        let detail = match frame.tag {
            b'E' => Failure::parse(frame.body).sqlstate().to_vec(),
            b'C' | b'Z' => frame.body.to_vec(),
            _ => Vec::new(),
        };
        summary.push(frame.tag.into());
        if !detail.is_empty() {
            summary += &format!("({})", String::from_utf8_lossy(&detail));
        }
    }
    assert!(replies.is_empty(), "a reply was cut short");
    summary
}
