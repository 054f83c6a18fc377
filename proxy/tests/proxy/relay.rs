use pg_deputy_proxy::relay::{Limits, Relay, Server};
use pg_deputy_proxy::wire::build;
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::Model;
use crate::rig::{CAPACITY, LIMITS, Rig, direct, relayed, script};

#[test]
fn an_approved_statement_is_one_slow_statement_that_succeeded() {
    let mut rig = Rig::new(LIMITS);
    assert_eq!(rig.send("Q begin, P s=write, B s, E, S"), "C(begin)Z(T)12C(write)Z(T)");
    assert_eq!(rig.send("Q gated, X gated, S"), "C(gated)Z(T)12C(gated)Z(T)");
    assert_eq!(rig.send("Q commit"), "C(commit)Z(I)");
    assert_eq!((rig.requests, rig.committed()), (2, 3));
}

#[test]
fn replies_that_the_client_has_not_seen_may_differ_in_the_second_run() {
    assert_eq!(Rig::new(LIMITS).send("Q vary; gated"), "DC(vary)C(gated)Z(I)");
}

#[test]
fn a_second_run_that_differs_commits_nothing() {
    let mut rig = Rig::new(LIMITS);
    assert_eq!(rig.send("X vary, H"), "12DC(vary)");
    assert_eq!(rig.send("X gated, X commit, S"), "12E(40001)Z(I)");
    assert_eq!(rig.committed(), 0);
}

#[test]
fn a_query_that_is_partly_delivered_is_not_run_again_since_it_would_commit_unchecked() {
    let mut rig = Rig::new(LIMITS);
    assert!(rig.send("Q big; vary; gated").ends_with("E(40001)Z(I)"));
    assert_eq!(rig.committed(), 0);
}

#[test]
fn a_transaction_is_not_run_again_past_an_error_that_kept_a_commit_from_running() {
    let mut rig = Rig::new(LIMITS);
    rig.send("Q begin, X fail, X commit, S");
    assert_eq!(rig.send("Q rollback; gated"), "C(rollback)E(40001)Z(I)");
}

#[test]
fn a_transaction_over_the_replay_limit_is_left_to_the_client() {
    let mut rig = Rig::new(Limits { replay: 20, ..LIMITS });
    rig.send("Q begin, Q write");
    assert_eq!(rig.send("Q gated"), "E(40001)Z(E)");
}

#[test]
fn after_a_denial_the_transaction_is_aborted_and_holds_no_backend() {
    let mut rig = Rig::new(LIMITS);
    rig.approves = false;
    rig.send("Q begin; write");
    assert_eq!(rig.send("X gated, H"), "12E(42501)");
    assert_eq!(rig.send("X write, S"), "Z(E)");
    assert!(!rig.holds_a_backend());
    assert_eq!(rig.send("Q write, Q commit"), "E(25P02)Z(E)C(commit)Z(I)");
    assert_eq!(rig.committed(), 0);
}

#[test]
fn a_failed_attach_fails_the_first_statement_in_the_way_of_its_protocol() {
    for (messages, replies) in [("Q write", "E(28000)Z(I)"), ("X write, H", "E(28000)")] {
        let mut rig = Rig::new(LIMITS);
        rig.bad_attaches = (1, false);
        assert_eq!(rig.send(messages), replies);
        assert_eq!(rig.send("S, Q write"), "Z(I)C(write)Z(I)");
        assert_eq!(rig.committed(), 1);
    }
}

#[test]
fn a_client_that_has_only_described_holds_no_backend() {
    let mut rig = Rig::new(LIMITS);
    assert_eq!(rig.send("P =write, D, H"), "1tn");
    assert!(!rig.holds_a_backend());
    assert_eq!(rig.send("B, E, H"), "2C(write)");
    assert!(rig.holds_a_backend());
}

const PLAIN: &[&str] =
    &["begin", "commit", "rollback", "write", "write", "rows 2", "rows 0", "fail", "bad", "big"];
const GATED: &[&str] =
    &["begin", "begin", "commit", "rollback", "write", "gated", "gated", "rows 2", "fail"];
const VARYING: &[&str] = &["write", "gated", "vary", "big", "rows 1"];

fn messages(sql: &'static [&'static str]) -> impl Strategy<Value = Vec<String>> {
    let name = || select(&["", "a", "b", "c"][..]);
    let message = prop_oneof![
        2 => prop::collection::vec(select(sql), 1..3).prop_map(|all| format!("Q {}", all.join(";"))),
        3 => (name(), select(sql)).prop_map(|(name, sql)| format!("P {name}={sql}")),
        3 => name().prop_map(|name| format!("B {name}, E")),
        2 => select(sql).prop_map(|sql| format!("X {sql}")),
        2 => (select(&["B", "D", "C"][..]), name()).prop_map(|(tag, name)| format!("{tag} {name}")),
        5 => select(&["S", "S", "H", "E"][..]).prop_map(String::from),
    ];
    let burst = prop::collection::vec(message, 1..5).prop_map(|burst| burst.join(","));
    prop::collection::vec(burst, 1..16)
}

fn chunk() -> impl Strategy<Value = usize> {
    select(&[1, 7, 100, usize::MAX][..])
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_client_cannot_tell_the_relay_from_a_backend_of_its_own(
        bursts in messages(PLAIN),
        chunk in chunk(),
        replay in select(&[1, 50, 1 << 20][..]),
        bad_attaches in 0..3_usize,
    ) {
        let mut rig = Rig::new(Limits { replay, ..LIMITS });
        (rig.chunk, rig.bad_attaches) = (chunk, (bad_attaches, true));
        prop_assert_eq!(relayed(&mut rig, &bursts), direct(&bursts));

        // A Parse closes what has been retired. The attach statement is one more.
        rig.send("Q rollback, C a, P a=write, S, C b, P b=write, S");
        prop_assert!(rig.backends.iter().all(|(_, model)| model.named_statements() <= CAPACITY + 1));
    }

    #[test]
    fn approvals_change_no_reply_and_no_outcome_unless_the_client_is_told_to_retry(
        bursts in messages(GATED),
        chunk in chunk(),
    ) {
        let mut rig = Rig::new(LIMITS);
        rig.chunk = chunk;
        let ((replies, committed), expected) = (relayed(&mut rig, &bursts), direct(&bursts));
        match replies.split_once("E(40001)") {
            Some((before, _)) => prop_assert!(expected.0.starts_with(before), "{replies}"),
            None => prop_assert_eq!((replies, committed), expected),
        }
    }

    #[test]
    fn a_denial_is_like_any_other_error(bursts in messages(GATED), chunk in chunk()) {
        let mut rig = Rig::new(LIMITS);
        (rig.chunk, rig.approves) = (chunk, false);
        let (replies, committed) = relayed(&mut rig, &bursts);
        let failing: Vec<_> = bursts.iter().map(|burst| burst.replace("gated", "fail")).collect();
        prop_assert_eq!((replies.replace("42501", "22012"), committed), direct(&failing));
    }

    #[test]
    fn exactly_the_writes_commit_that_the_client_is_told_have(
        bursts in messages(VARYING),
        chunk in chunk(),
    ) {
        let mut rig = Rig::new(LIMITS);
        rig.chunk = chunk;
        let (replies, committed) = relayed(&mut rig, &bursts);
        let succeeded = replies.split("Z(I)").filter(|transaction| !transaction.contains("E("));
        let told = succeeded.map(|t| t.matches("(write)").count() + t.matches("(gated)").count());
        prop_assert_eq!(committed, told.sum::<usize>(), "{}", replies);
    }

    #[test]
    fn an_abandoned_transaction_commits_nothing_and_frees_its_backend(bursts in messages(PLAIN)) {
        let mut rig = Rig::new(LIMITS);
        rig.send(&format!("{}, H", bursts.join(",")));
        let committed = rig.committed();
        prop_assert!(rig.abandon());
        prop_assert_eq!(rig.committed(), committed);
    }

    #[test]
    fn no_bytes_from_a_client_make_it_panic(
        bursts in messages(PLAIN),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = script(&bursts.join(","));
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        let (mut relay, mut server) = (Relay::new(LIMITS, vec![], b""), Server::new([].into(), 1));
        relay.begin(&mut server, true, |_, _| {});
        _ = relay.advance(Some(&mut server));
        server.input.push(b"2\0\0\0\x04C\0\0\0\x04Z\0\0\0\x05T");
        relay.input.push(&bytes);
        _ = relay.advance(Some(&mut server));
    }

    #[test]
    fn no_bytes_from_a_backend_make_it_panic(
        bursts in messages(GATED),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let (mut relay, mut server) = (Rig::new(LIMITS).relay, Server::new([].into(), 1));
        let mut model = Model::behind_relay(0);
        relay.input.push(&script(&bursts.join(",")));
        relay.begin(&mut server, true, |_, out| out.push(0));
        relay.advance(Some(&mut server)).unwrap();
        model.receive(&[&server.output, build::FLUSH].concat());
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut model.flushed) = *byte);
        server.input.push(&model.flushed);
        _ = relay.advance(Some(&mut server));
    }
}
