use pg_deputy_proxy::failure::{Cause, Failure};
use pg_deputy_proxy::relay::sql::{self, Kind, TokenUse};
use pg_deputy_proxy::wire::startup::{self, PROTOCOL_3_0, Packet, Startup};
use pg_deputy_proxy::wire::{Buffer, Frame, FrameError, HEADER_LEN, build};
use proptest::prelude::*;
use proptest::sample::select;

fn token_use(sql: &str) -> String {
    match sql::token_use(sql.as_bytes()) {
        TokenUse::None => "none".into(),
        TokenUse::Misplaced => "misplaced".into(),
        TokenUse::Renewal(token) => token.expose().into(),
    }
}

fn startup(pairs: &str) -> Result<Startup, Failure> {
    match Packet::parse(&[&PROTOCOL_3_0.to_be_bytes(), pairs.as_bytes(), b"\0"].concat())? {
        Packet::Startup(startup) => Ok(startup),
        _ => panic!("it is a startup packet"),
    }
}

#[test]
fn renewal_is_recognised_however_it_is_spelt() {
    for sql in [
        "SET deputy.token = 'T'",
        "set session DEPUTY.Token to 'T';;",
        "/* a /* nested */ comment */ SET \"deputy\" . \"token\"=$x$T$x$ -- done",
        "SET \"deputy.token\" = E'T\n'",
    ] {
        assert_eq!(token_use(sql), "T", "{sql}");
    }
}

#[test]
fn a_token_that_would_reach_postgres_is_noticed_and_a_mere_mention_is_not() {
    for (sql, expected) in [
        ("SELECT 1; SET deputy.token = 'T'", "misplaced"),
        ("SET deputy.token = 'T'; SELECT 1", "misplaced"),
        ("SET deputy.token = unquoted.j.wt", "misplaced"),
        ("SELECT pg_catalog.set_config('deputy.token', $1, false)", "misplaced"),
        ("SELECT 'it''s; SET deputy.token = 1', E'\\'; SET deputy.token'", "none"),
        ("SELECT $1, $$; SET deputy.token$$ -- ; SET deputy.token", "none"),
        ("SELECT deputy.token FROM deputy", "none"),
    ] {
        assert_eq!(token_use(sql), expected, "{sql}");
    }
}

#[test]
fn a_statement_is_judged_by_its_first_word() {
    assert_eq!(sql::kind(b" /* x */ ;Start transaction"), Kind::Begin);
    assert_eq!(sql::kind(b"-- x\nDISCARD ALL"), Kind::Deallocate);
    assert_eq!(sql::kind(b"beginning"), Kind::Ordinary);
    assert!(sql::has_several_statements(b"a; b") && !sql::has_several_statements(b";a ';' b;; "));
}

#[test]
fn startup_settings_leave_out_what_is_the_proxys() {
    let options = r"options|-c deputy.scope=a\ b,c -c TimeZone=x -c jit=off|";
    let pairs = format!("user|bot|TimeZone|y|_pq_.z|1|{options}").replace('|', "\0");
    let startup = startup(&pairs).unwrap();
    assert_eq!((startup.user.as_str(), startup.database.as_str()), ("bot", "bot"));
    assert_eq!(startup.narrowed_to.unwrap().to_string(), "a b c");
    assert_eq!(
        startup.settings,
        [("jit".into(), b"off".into()), ("timezone".into(), b"y".into())].into()
    );
}

#[test]
fn text_in_an_error_cannot_pose_as_a_field_and_suits_any_encoding() {
    let failure = Cause::Cancelled.because("é\0C00000");
    let received = Failure::parse(&failure.to_frame(b'E', false)[HEADER_LEN..]);
    assert_eq!(received.to_string(), "cancelled: \\u00e9 C00000");
    assert_eq!(received.sqlstate(), b"57014");
}

#[test]
fn a_length_is_judged_from_the_header_alone() {
    assert_eq!(Frame::parse(b"Q\0\0\0\x0f", 10).err(), Some(FrameError::TooLarge));
    assert_eq!(Frame::parse(b"Q\0\0\0\x03", 10).err(), Some(FrameError::BadLength));
    assert_eq!(Frame::parse(b"Q\xff\xff\xff\xff", usize::MAX).err(), Some(FrameError::BadLength));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn frames_come_out_whole_however_their_bytes_arrive(
        frames in prop::collection::vec(any::<(u8, Vec<u8>)>(), 0..8),
        chunk in 1..40_usize,
    ) {
        let (mut bytes, mut buffer, mut parsed) = (Vec::new(), Buffer::default(), Vec::new());
        frames.iter().for_each(|(tag, body)| build::frame(&mut bytes, *tag, |out| out.extend(body)));
        for chunk in bytes.chunks(chunk) {
            buffer.push(chunk);
            while let Some(frame) = Frame::parse(&buffer, usize::MAX).unwrap() {
                parsed.push((frame.tag, frame.body.to_vec()));
                buffer.consume(frame.raw.len());
            }
        }
        prop_assert_eq!(parsed, frames);
    }

    #[test]
    fn no_bytes_make_a_parser_panic(bytes in prop::collection::vec(select(&b"\0\x01 -c=\\a\xff"[..]), 0..40)) {
        _ = Packet::parse(&[&PROTOCOL_3_0.to_be_bytes(), b"options\0".as_slice(), &bytes].concat());
        _ = startup::bearer_token(&[b"OAUTHBEARER\0\0\0\0\0n,,\x01auth=".as_slice(), &bytes].concat());
        let frame = Failure::parse(&bytes).to_frame(b'E', true);
        prop_assert_eq!(Failure::parse(&frame[HEADER_LEN..]), Failure::parse(&bytes));
    }

    #[test]
    fn no_sql_makes_the_lexer_panic_and_any_sql_in_a_string_is_only_text(
        pieces in prop::collection::vec(
            select(&["'", "\"", "$", "$a$", "e", "\\", "/*", "*/", "--", "\n", ";", "é", "SET deputy.token="][..]),
            0..12,
        ),
    ) {
        let sql = pieces.concat();
        _ = (token_use(&sql), sql::kind(sql.as_bytes()));
        prop_assert_eq!(token_use(&format!("SELECT '{}'", sql.replace('\'', "''"))), "none");
    }
}
