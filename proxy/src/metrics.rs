//! Prometheus metrics. No label holds anything that a client chose.

use std::sync::LazyLock;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::proxy::Proxy;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

#[derive(Default)]
pub struct Metrics {
    pub transactions: Counter,
    pub backends_opened: Counter,
    pub logins: Outcomes,
    pub exchanges: Outcomes,
    pub approvals: Outcomes,
    pub webhooks: Outcomes,
    pub failures: Outcomes,
}

#[derive(Default)]
pub struct Outcomes(Family<[(&'static str, &'static str); 1], Counter>);

impl Outcomes {
    pub fn count(&self, outcome: &'static str) {
        self.0.get_or_create(&[("outcome", outcome)]).inc();
    }
}

/// In the OpenMetrics text format.
pub fn render(proxy: &Proxy) -> String {
    let (mut registry, metrics) = (Registry::with_prefix("pg_deputy"), &*METRICS);
    for (name, help, counter) in [
        ("transactions", "Attaches sent to the database", &metrics.transactions),
        ("backends_opened", "Connections opened to the database", &metrics.backends_opened),
    ] {
        registry.register(name, help, counter.clone());
    }
    for (name, help, outcomes) in [
        ("logins", "Logins, by ok or the reason", &metrics.logins),
        ("exchanges", "Token exchanges, by ok or the reason", &metrics.exchanges),
        ("approvals", "Requests for approval that have ended", &metrics.approvals),
        ("webhooks", "Webhook messages", &metrics.webhooks),
        (
            "failures",
            "Transactions and sessions that the proxy failed, by reason",
            &metrics.failures,
        ),
    ] {
        registry.register(name, help, outcomes.0.clone());
    }
    let setup = proxy.setup();
    let (busy, idle, waiting) = (setup.pools().map(|pool| pool.counts()))
        .fold((0, 0, 0), |sum, pool| (sum.0 + pool.0, sum.1 + pool.1, sum.2 + pool.2));
    for (name, help, value) in [
        ("clients", "Clients that are logged in", proxy.clients.count()),
        ("clients_waiting", "Clients that wait for a backend", waiting),
        ("backends_busy", "Backends that serve a client", busy),
        ("backends_idle", "Backends that are free", idle),
        ("approvals_pending", "Requests that wait for a user", proxy.approvals.pending()),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    let mut text = String::new();
    _ = encode(&mut text, &registry);
    text
}
