//! What the proxy reads: the Postgres protocol from both sides, and its config.

use pg_deputy_proxy::config::Config;
use pg_deputy_proxy::config::database_url::DatabaseUrl;
use pg_deputy_proxy::failure::Failure;
use pg_deputy_proxy::relay::{Event, Limits, Relay, Server, sql};
use pg_deputy_proxy::wire::HEADER_LEN;
use pg_deputy_proxy::wire::startup::{self, Packet};

use crate::model::Model;
use crate::rig::{LIMITS, Rig, direct, relayed, script};

/// Divides a client's bytes from a backend's.
const DIVIDER: u8 = 0xfe;

/// The first byte chooses the parser.
pub fn wire(data: &[u8]) {
    let Some((parser, data)) = data.split_first() else { return };
    match parser % 7 {
        0 => _ = Packet::parse(data),
        1 => _ = startup::bearer_token(data),
        2 => _ = (sql::token_use(data), sql::kind(data), sql::has_several_statements(data)),
        3 => _ = DatabaseUrl::parse(&String::from_utf8_lossy(data)),
        // An address would be looked up in the DNS.
        4 if data.windows(6).any(|key| key == b"listen") || data.contains(&b'\\') => {}
        4 => _ = toml::from_slice::<Config>(data),
        5 => {
            let failure = Failure::parse(data);
            assert_eq!(Failure::parse(&failure.to_frame(b'E', false)[HEADER_LEN..]), failure);
        }
        _ => raw_frames(data),
    }
}

/// Each byte is a message. A client must get from the relay what a backend of its own would give.
pub fn relay(data: &[u8]) {
    const SQL: [&str; 8] =
        ["begin", "commit", "rollback", "write", "rows 2", "fail", "bad", "gated"];
    let Some((&options, data)) = data.split_first() else { return };
    let message = |byte: &u8| {
        let (sql, name) =
            (SQL[usize::from(byte & 7)], ["", "a", "b", "c"][usize::from(byte >> 3 & 3)]);
        match byte >> 5 {
            0 if name.is_empty() => format!("Q {sql}"),
            0 => format!("Q {};{sql}", SQL[usize::from(byte >> 3 & 3) - 1]),
            1 | 2 => format!("P {name}={sql}"),
            3 => format!("B {name}, E"),
            4 => format!("X {sql}"),
            5 => format!("{} {name}", ["B", "D", "C", "E"][usize::from(byte & 3)]),
            _ => ["S", "H"][usize::from(byte & 1)].into(),
        }
    };
    let burst = |bytes: &[u8]| bytes.iter().map(message).collect::<Vec<_>>().join(",");
    let mut bursts: Vec<_> =
        data[..data.len().min(64)].split_inclusive(|byte| byte >> 5 == 7).map(burst).collect();
    let mut rig =
        Rig::new(Limits { replay: if options & 1 == 0 { 1 << 20 } else { 40 }, ..LIMITS });
    rig.chunk = [usize::MAX, 3, 17, 100][usize::from(options >> 1 & 3)];
    (rig.approves, rig.bad_attaches) = (options & 8 == 0, (usize::from(options >> 4 & 1), true));
    let (replies, committed) = relayed(&mut rig, &bursts);
    if !rig.approves {
        bursts.iter_mut().for_each(|burst| *burst = burst.replace("gated", "fail"));
    }
    match replies.split_once("E(40001)") {
        Some((before, _)) => assert!(direct(&bursts).0.starts_with(before), "{bursts:?}"),
        None => assert_eq!(
            (replies.replace("42501", "22012"), committed),
            direct(&bursts),
            "{bursts:?}"
        ),
    }
}

pub fn seeds() -> Vec<(&'static str, Vec<u8>)> {
    let config = "threads = 2\n[database]\nurl = { env = 'U' }\n[issuer]\nurl = 'https://idp'\n\
        audience = 'db'\ntimeout = '1s'\n[agents.a]\nclient_id = 'c'\nkey = 'k'\nscopes = ['s']\n\
        [limits]\nmax_message = '1MB'\n";
    let parsers: [&[u8]; 6] = [
        b"\0\x03\0\x02user\0a\0_pq_.x\0\0options\0-c deputy.scope=a\\ b --x-y=1\0\0",
        b"OAUTHBEARER\0\0\0\0\0n,,\x01auth=Bearer t\x01\x01",
        b"/* a */ SET deputy.token = $a$t$a$; -- b\nSELECT set_config('deputy.token', E'\\'')",
        b"postgresql://u:p%2F@a:1,[::1]/d?sslmode=verify-full&host=/x,y&port=1,2",
        config.as_bytes(),
        b"SERROR\0VERROR\0C42501\0Mapproval_required: a\0\0",
    ];
    let mut seeds: Vec<_> =
        (0..).zip(parsers).map(|(n, seed)| ("wire", [&[n], seed].concat())).collect();
    for messages in [
        "P a=write, B a, E, D a, C a, S",
        "Q begin; rows 2; gated",
        "X fail, H",
        "Q SET deputy.token='t'",
    ] {
        let (mut relay, mut server, mut model) =
            (Rig::new(LIMITS).relay, server(), Model::behind_relay(0));
        relay.input.push(&script(messages));
        relay.begin(&mut server, true, |_, out| out.push(0));
        _ = relay.advance(Some(&mut server));
        model.receive(&server.output);
        seeds.push(("wire", [&[6], &script(messages)[..], &[DIVIDER], &model.flushed].concat()));
    }
    seeds.push(("relay", vec![0, 0x00, 0x2b, 0x68, 0xe0, 0x87, 0xe1, 0x01]));
    seeds
}

/// A client's bytes, and then a backend's, in pieces.
fn raw_frames(data: &[u8]) {
    let mut pieces = data.split(|byte| *byte == DIVIDER);
    let (mut relay, mut server, mut leased): (Relay, _, _) =
        (Rig::new(LIMITS).relay, server(), false);
    relay.input.push(pieces.next().unwrap_or_default());
    for _ in 0..200 {
        match relay.advance(leased.then_some(&mut server)) {
            Err(_) | Ok(Some(Event::Terminated)) => return,
            Ok(None) => match pieces.next() {
                Some(piece) => server.input.push(piece),
                None => {
                    _ = (relay.said_goodbye(), leased && relay.abandon(&mut server));
                    return;
                }
            },
            Ok(Some(Event::NeedBackend)) => {
                (server, leased) = (self::server(), true);
                relay.begin(&mut server, true, |_, _| {});
            }
            Ok(Some(Event::Renew(_))) => relay.renewed(Ok(())),
            Ok(Some(Event::Idle)) => leased = false,
            Ok(Some(Event::Interrupted(_))) => {
                leased = false;
                if data.len().is_multiple_of(2) || !relay.rerun() {
                    relay.fail(&Failure::like_postgres("40001", b"again"));
                }
            }
        }
        relay.output.written(relay.output.ready().len());
    }
}

fn server() -> Server {
    Server::new(Default::default(), 2)
}

#[test]
fn the_seeds_are_no_finds() {
    for (target, seed) in seeds() {
        if target == "wire" { wire(&seed) } else { relay(&seed) }
    }
}
