//! `pg-deputy serve`: the listeners, the signals and the drain.

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pg_deputy_support::stop_signal;
use pg_deputy_support::values::Address;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{interval, sleep, timeout};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{Config, Log, LogFormat};
use crate::proxy::Proxy;
use crate::setup::Setup;
use crate::{http, session};

const BACKLOG: u32 = 4096;
/// Connections beyond `max_clients`, for logins, their refusals and cancel requests.
const SPARE_CONNECTIONS: usize = 1024;

pub fn run(path: &Path) -> Result<(), String> {
    let setup = Setup::load(path, None)?;
    start_log(setup.config.log);
    raise_file_limit(setup.config.limits.max_clients.get());
    let mut builder = match setup.config.threads.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let runtime = builder.worker_threads(setup.config.threads.get()).enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start threads: {error}"))?;
    let outcome = runtime.block_on(serve(path, Proxy::new(setup)));
    runtime.shutdown_background();
    outcome
}

/// An error here, such as too many open files, passes.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::error!(%error, "cannot accept a connection"),
        }
        sleep(Duration::from_millis(200)).await;
    }
}

async fn serve(path: &Path, proxy: Arc<Proxy>) -> Result<(), String> {
    let no_signals = |error| format!("cannot handle signals: {error}");
    let stop = stop_signal().map_err(no_signals)?;
    let hangups = signal(SignalKind::hangup()).map_err(no_signals)?;
    let addresses = listen(&proxy)?;
    tokio::spawn(sweep(proxy.clone()));
    tokio::spawn(reload(hangups, path.into(), proxy.clone()));
    tracing::info!(addresses, "listening");
    _ = writeln!(io::stdout(), "pg-deputy ready {addresses}");

    stop.await;
    // The listener stays open, for cancel requests and to tell new clients why they are refused.
    tracing::info!(clients = proxy.clients.count(), "draining");
    proxy.clients.drain();
    proxy.tasks.close();
    let limit = proxy.setup().config.limits.drain_timeout.0;
    let stop_again = stop_signal().map_err(no_signals)?;
    tokio::select! {
        _ = timeout(limit, proxy.tasks.wait()) => {}
        () = stop_again => {}
    }
    tracing::info!(clients = proxy.clients.count(), "stopping");
    proxy.clients.stop();
    _ = timeout(Duration::from_secs(2), proxy.tasks.wait()).await;
    Ok(())
}

/// Starts the servers, and says where they are.
fn listen(proxy: &Arc<Proxy>) -> Result<String, String> {
    let config = &proxy.setup().config;
    let (listener, address) = bind(config, &["listen"], config.listen)?;
    tokio::spawn(accept_clients(listener, proxy.clone()));
    let mut addresses = format!("listen={address}");
    let servers = [
        config.metrics.map(|metrics| ("metrics", metrics.listen, http::operations(), false)),
        config
            .callback
            .map(|callback| ("callback", callback.listen, http::callbacks(), callback.tls)),
    ];
    for (name, address, routes, tls) in servers.into_iter().flatten() {
        let (listener, address) = bind(config, &[name, "listen"], address)?;
        tokio::spawn(http::serve(listener, routes, proxy.clone(), tls));
        addresses += &format!(" {name}={address}");
    }
    Ok(addresses)
}

fn bind(
    config: &Config,
    keys: &[&str],
    Address(address): Address,
) -> Result<(TcpListener, SocketAddr), String> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let bound = socket.local_addr()?;
        io::Result::Ok((socket.listen(BACKLOG)?, bound))
    };
    bind().map_err(|error| config.error(keys, format!("cannot listen on {address}: {error}")))
}

async fn accept_clients(listener: TcpListener, proxy: Arc<Proxy>) {
    loop {
        let (socket, peer) = accept(&listener).await;
        let most = proxy.setup().config.limits.max_clients.get().saturating_add(SPARE_CONNECTIONS);
        if proxy.tasks.len() < most {
            proxy.tasks.spawn(session::run(proxy.clone(), socket, peer));
        }
    }
}

async fn reload(mut hangups: Signal, path: Arc<Path>, proxy: Arc<Proxy>) {
    while hangups.recv().await.is_some() {
        let (proxy, path) = (proxy.clone(), path.clone());
        let outcome = tokio::task::spawn_blocking(move || proxy.reload(&path)).await;
        match outcome.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(()) => tracing::info!("configuration reloaded"),
            Err(error) => tracing::error!(error, "reload failed, and nothing has changed"),
        }
    }
}

async fn sweep(proxy: Arc<Proxy>) {
    let mut seconds = interval(Duration::from_secs(1));
    loop {
        for _ in 0..30 {
            seconds.tick().await;
            proxy.setup().pools().for_each(|pool| pool.sweep());
        }
        proxy.sweep();
    }
}

fn start_log(log: Log) {
    // Libraries may log what they send, so only our own events are let through.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), log.level.0);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match log.format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}

fn raise_file_limit(max_clients: usize) {
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    if files < max_clients.saturating_add(SPARE_CONNECTIONS) as u64 {
        tracing::warn!(files, max_clients, "the limit on open files is too low for max_clients");
    }
}
