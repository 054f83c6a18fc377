use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use pg_deputy_proxy::config::database_url::{DatabaseUrl, Target};
use pg_deputy_proxy::config::{Config, Limits};
use proptest::prelude::*;
use proptest::sample::select;

/// Each host, with a star if it gets TLS.
fn hosts(url: &str) -> String {
    let url = DatabaseUrl::parse(url).unwrap();
    let show = |host| format!("{host}{}", if url.uses_tls(host) { "*" } else { "" });
    url.hosts.iter().map(show).collect::<Vec<_>>().join(", ")
}

#[test]
fn hosts_are_read_as_libpq_reads_them_and_get_tls_off_loopback() {
    for (url, expected) in [
        (
            "postgres://u@db.test,[::1]:7,[2001:db8::1]/d",
            "db.test port 5432*, ::1 port 7, 2001:db8::1 port 5432*",
        ),
        ("postgresql://u@/d?port=7&host=/run/pg,localhost", "/run/pg port 7, localhost port 7"),
        ("postgresql://u@%2Frun%2Fpg:7/d?sslmode=verify-full", "/run/pg port 7"),
        ("postgresql:///?user=u&dbname=d&host=a,b&port=1,2", "a port 1*, b port 2*"),
        ("postgresql://u@localhost/d?sslrootcert=ca.pem\r\n", "localhost port 5432*"),
    ] {
        assert_eq!(hosts(url), expected);
    }
    let url = DatabaseUrl::parse("postgresql://u@h/d?target_session_attrs=prefer-standby").unwrap();
    assert_eq!(url.target, Target::PreferStandby);
}

#[test]
fn a_url_that_would_trust_any_server_is_refused() {
    for mode in ["disable", "allow", "prefer", "require", "verify-ca"] {
        let error =
            DatabaseUrl::parse(&format!("postgresql://u@localhost,db.test/d?sslmode={mode}"));
        assert!(error.unwrap_err().contains("verify-full"));
    }
}

#[test]
fn sizes_and_times_have_units_and_bounds() {
    let limits = |text: &str| toml::from_str::<Limits>(text);
    assert_eq!(limits("max_message = '2 MB'").unwrap().max_message.0, 2 << 20);
    assert_eq!(limits("wait_timeout = '2m'").unwrap().wait_timeout.0.as_secs(), 120);
    for bad in
        ["max_message = -1", "max_message = '2GB'", "wait_timeout = '0s'", "wait_timeout = '9y'"]
    {
        assert!(limits(bad).is_err(), "{bad}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_encoded_password_comes_back_whole(password in "[^\0]{1,20}") {
        let encoded = utf8_percent_encode(&password, NON_ALPHANUMERIC);
        let url = DatabaseUrl::parse(&format!("postgresql://u:{encoded}@h/d")).unwrap();
        let parsed = url.password.unwrap();
        prop_assert_eq!(parsed.expose(), password);
    }

    #[test]
    fn no_part_of_an_unencoded_password_shows_in_an_error_or_a_host(
        pieces in prop::collection::vec(select(&["SECRET", "/", "?", "@", ":", ",", "&", "=", "%", "1"][..]), 0..8),
    ) {
        let shown = match DatabaseUrl::parse(&format!("postgresql://u:{}@h/d", pieces.concat())) {
            Ok(url) => format!("{:?}", (url.hosts, url.database)),
            Err(error) => error,
        };
        prop_assert!(!shown.contains("SECRET"), "{shown}");
    }

    #[test]
    fn no_damage_to_a_config_makes_it_panic(
        damage in prop::collection::vec((any::<prop::sample::Index>(), select(&b"0\"[]{}=.-9 \n"[..])), 1..4),
    ) {
        let mut text = crate::manual::example().into_bytes();
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut text) = *byte);
        _ = toml::from_slice::<Config>(&text);
    }
}
