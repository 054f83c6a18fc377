//! As much of a backend as the relay can tell: statements, transactions, skipping and flushing.
//!
//! Its SQL is a word: `begin`, `commit`, `rollback`, `write`, `fail`, `rows N`, `vary` (a row that
//! differs each time), `big` (more rows than the relay holds back), `bad` (which does not parse)
//! and `gated` (a write that needs an approval).

use std::collections::HashMap;

use pg_deputy_core::approval::{Challenge, Kind};
use pg_deputy_core::channel::report;
use pg_deputy_core::crypto;
use pg_deputy_proxy::failure::Failure;
use pg_deputy_proxy::relay::PRESENT_STATEMENT;
use pg_deputy_proxy::wire::{Fields, Frame, build};

#[derive(Default)]
pub struct Model {
    /// The writes that have committed.
    pub committed: usize,
    pub flushed: Vec<u8>,
    /// Behind a relay, the approvals that the attach brought. Otherwise none is needed.
    approvals: Option<u8>,
    attached: bool,
    committed_since_attach: bool,
    input: Vec<u8>,
    output: Vec<u8>,
    statements: HashMap<Vec<u8>, String>,
    portal: Option<String>,
    block: Block,
    writes: usize,
    skipping: bool,
    varying: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Block {
    #[default]
    None,
    Open,
    Aborted,
}

/// The attach's message that makes it fail. Any other is a number of approvals.
pub const BAD_TOKEN: u8 = 255;

impl Model {
    /// `seed` sets its `vary` apart from another backend's.
    pub fn behind_relay(seed: usize) -> Self {
        let statements = [(PRESENT_STATEMENT.to_vec(), String::new())].into();
        Self { approvals: Some(0), statements, varying: seed << 20, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.block == Block::None && self.writes == 0 && !self.attached && !self.skipping
    }

    pub fn named_statements(&self) -> usize {
        self.statements.keys().filter(|name| !name.is_empty()).count()
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        let mut input = std::mem::take(&mut self.input);
        input.extend(bytes);
        let mut rest = input.as_slice();
        while let Some(frame) = Frame::parse(rest, usize::MAX).unwrap() {
            let (mut frame, mut after) = (frame, &rest[frame.raw.len()..]);
            // The extension answers a Close only once it has seen what follows.
            if frame.tag == b'C' && self.approvals.is_some() && !self.skipping {
                match (after.first(), Frame::parse(after, usize::MAX).unwrap()) {
                    (None, _) | (Some(b'd'), None) => break,
                    (Some(b'd'), Some(attach)) => {
                        (frame, after) = (attach, &after[attach.raw.len()..])
                    }
                    _ => {}
                }
            }
            rest = after;
            if self.skipping && frame.tag != b'S' {
                continue;
            }
            if let Err(error) = self.handle(frame.tag, Fields(frame.body)) {
                self.output.extend(error.to_frame(b'E', true));
                self.flushed.append(&mut self.output);
                (self.writes, self.portal, self.skipping) = (0, None, frame.tag != b'Q');
                self.block = if self.block == Block::None { Block::None } else { Block::Aborted };
            }
            if matches!(frame.tag, b'Q' | b'S') {
                self.ready();
            }
        }
        self.input = rest.to_vec();
    }

    fn handle(&mut self, tag: u8, mut fields: Fields) -> Result<(), Failure> {
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap()).into_owned();
        match tag {
            b'Q' => {
                self.statements.remove(b"".as_slice());
                self.portal = None;
                let sql = text(fields.text());
                let statements = || sql.split(';').map(str::trim);
                statements().try_for_each(check_syntax)?;
                statements().try_for_each(|statement| self.execute(statement))?;
            }
            b'P' => {
                let (name, sql) = (fields.text().unwrap(), text(fields.text()));
                self.statements.retain(|known, _| !(name.is_empty() && known.is_empty()));
                check_syntax(&sql).and(self.check_block(&sql))?;
                if self.statements.contains_key(name) {
                    return Err(error("42P05"));
                }
                self.statements.insert(name.into(), sql);
                self.send(b'1', b"");
            }
            b'B' => {
                let name = fields.text().and(fields.text()).unwrap();
                let sql = self.statements.get(name).ok_or(error("26000"))?.clone();
                self.check_block(&sql)?;
                self.portal = Some(sql);
                self.send(b'2', b"");
            }
            b'D' => {
                let name = fields.byte().and(fields.text()).unwrap();
                // Postgres would describe one that returns no rows, which the relay cannot promise.
                self.check_block(self.statements.get(name).ok_or(error("26000"))?)?;
                self.send(b't', b"\0\0");
                self.send(b'n', b"");
            }
            b'C' => {
                self.statements.remove(fields.byte().and(fields.text()).unwrap());
                self.send(b'3', b"");
            }
            b'E' => {
                let sql = self.portal.take().ok_or(error("34000"))?;
                self.execute(&sql)?;
            }
            b'd' if self.approvals.is_some() => {
                assert!(self.is_idle(), "an attach came in a transaction");
                self.approvals = fields.byte();
                if self.approvals == Some(BAD_TOKEN) {
                    return Err(error("28000"));
                }
                (self.attached, self.committed_since_attach) = (true, false);
                self.send(b'3', b"");
            }
            b'H' => self.flushed.append(&mut self.output),
            _ => {}
        }
        Ok(())
    }

    fn execute(&mut self, sql: &str) -> Result<(), Failure> {
        self.check_block(sql)?;
        assert_eq!(self.attached, self.approvals.is_some(), "for {sql}");
        match sql {
            "begin" | "BEGIN" => self.block = Block::Open,
            "commit" => self.commit(),
            "rollback" | "ROLLBACK" => (self.writes, self.block) = (0, Block::None),
            "write" => self.writes += 1,
            "gated" => self.gated()?,
            "vary" => {
                self.varying += 1;
                self.send(b'D', &self.varying.to_be_bytes());
            }
            "big" => (0..10).for_each(|_| self.send(b'D', &[0; 8000])),
            _ => {
                let rows = sql.strip_prefix("rows ").ok_or(error("22012"))?;
                (0..rows.parse().unwrap()).for_each(|row: u8| self.send(b'D', &[row]));
            }
        }
        self.send(b'C', sql.as_bytes());
        Ok(())
    }

    fn gated(&mut self) -> Result<(), Failure> {
        if self.approvals != Some(0) {
            self.approvals = self.approvals.map(|left| left - 1);
            self.writes += 1;
            return Ok(());
        }
        let (scopes, digest, summary, agent_summary, changes) = Default::default();
        let (kind, committed) = (Kind::Changes, self.committed_since_attach);
        let challenge =
            Challenge { kind, scopes, digest, summary, agent_summary, changes, committed };
        let value = crypto::encode(serde_json::to_vec(&challenge).unwrap());
        build::parameter_status(&mut self.output, report::CHALLENGE.as_bytes(), value.as_bytes());
        Err(Failure::like_postgres("42501", b"approval_required: ask"))
    }

    fn check_block(&self, sql: &str) -> Result<(), Failure> {
        let ends = matches!(sql, "commit" | "rollback" | "ROLLBACK");
        if self.block == Block::Aborted && !ends { Err(error("25P02")) } else { Ok(()) }
    }

    fn commit(&mut self) {
        self.committed += std::mem::take(&mut self.writes);
        (self.block, self.committed_since_attach) = (Block::None, true);
    }

    fn ready(&mut self) {
        if self.block == Block::None {
            self.commit();
            (self.attached, self.portal) = (false, None);
        }
        self.skipping = false;
        self.send(b'Z', &[b"ITE"[self.block as usize]]);
        self.flushed.append(&mut self.output);
    }

    fn send(&mut self, tag: u8, body: &[u8]) {
        build::frame(&mut self.output, tag, |out| out.extend(body));
        if self.output.len() > 8192 {
            self.flushed.append(&mut self.output);
        }
    }
}

fn check_syntax(sql: &str) -> Result<(), Failure> {
    if sql == "bad" { Err(error("42601")) } else { Ok(()) }
}

fn error(sqlstate: &str) -> Failure {
    Failure::like_postgres(sqlstate, b"no")
}
