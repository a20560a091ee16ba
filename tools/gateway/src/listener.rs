//! The command line, the listening socket, and the drain at the end.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_util::task::TaskTracker;

use crate::config::Config;
use crate::gateway::Gateway;
use crate::launch::{Launcher, Monitors};
use crate::{body, connection, router};

const BACKLOG: u32 = 4096;
const MOST_CONNECTIONS: u64 = 16_384;
/// Two for the client, one for the monitor, and a pair for a guest's port.
const DESCRIPTORS_PER_CONNECTION: u64 = 5;
/// The media type of metrics.
pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serve sandboxes over the network, to Coppice's clients and to E2B's
#[derive(clap::Args)]
pub struct Flags {
    /// Where to listen
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7780")]
    listen: SocketAddr,
    /// A certificate and its chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Take plain HTTP from beyond loopback, since a proxy in front does the TLS
    #[arg(long)]
    behind_proxy: bool,
    /// Sandboxes' ports are at PORT-ID.DOMAIN [default: localhost, with the port]
    #[arg(long)]
    domain: Option<String>,
    /// Where to serve Prometheus metrics, which need no key
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,
    /// How long requests may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain: u32,
}

/// Serves until a signal, and then until the requests under way have ended.
pub fn run<M: Monitors + 'static>(
    home: &Path,
    flags: Flags,
    as_json: bool,
    monitors: impl AsyncFnOnce(&Config) -> Result<M>,
) -> Result<()> {
    let tls = flags.tls_cert.as_deref().zip(flags.tls_key.as_deref());
    let tls = tls.map(|(chain, key)| acceptor(chain, key)).transpose()?;
    ensure!(
        tls.is_some() || flags.behind_proxy || flags.listen.ip().is_loopback(),
        "keys would cross the network in plain text: give --tls-cert and --tls-key, or \
         --behind-proxy if a proxy does the TLS"
    );
    log_to_stderr();
    // An MCP call takes such a thread for as long as it runs, and must leave others for the rest.
    let threads = MOST_CONNECTIONS as usize;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(threads)
        .build()?;
    let served = runtime.block_on(serve(home, flags, tls, as_json, monitors));
    runtime.shutdown_background();
    served
}

/// Sends this process's log there.
pub fn log_to_stderr() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    log.log_internal_errors(false).init();
}

async fn serve<M: Monitors + 'static>(
    home: &Path,
    flags: Flags,
    tls: Option<TlsAcceptor>,
    as_json: bool,
    monitors: impl AsyncFnOnce(&Config) -> Result<M>,
) -> Result<()> {
    let places = Arc::new(Semaphore::new(most_connections()));
    let listener = listen(flags.listen)?;
    let metrics = flags.metrics_listen.map(listen).transpose()?;
    let address = listener.local_addr()?;
    let domain = flags.domain.unwrap_or_else(|| format!("localhost:{}", address.port()));
    let config = Config::read(home)?;
    let launcher = Launcher::new(home, monitors(&config).await?)?;
    let is_https = tls.is_some() || flags.behind_proxy;
    let gateway = Arc::new(Gateway::new(home, config, launcher, domain, is_https));
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
    let metrics_address = metrics.as_ref().map(TcpListener::local_addr).transpose()?;
    let greeting =
        if as_json { json!({"url": url, "metrics": metrics_address}).to_string() } else { url };
    writeln!(std::io::stdout(), "{greeting}")?;
    if let Some(listener) = metrics {
        tokio::spawn(serve_metrics(listener, gateway.clone()));
    }

    let connections = TaskTracker::new();
    let accept_all = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let (stream, peer) = accept(&listener).await;
            let served =
                connection::serve(gateway.clone(), stream, peer, tls.clone(), router::route);
            connections.spawn(async move {
                let _place = place;
                served.await
            });
        }
    };
    tokio::select! {
        () = accept_all => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    drop(listener);
    tracing::info!(connections = connections.len(), "draining");
    gateway.draining.cancel();
    connections.close();
    tokio::select! {
        _ = tokio::time::timeout(Duration::from_secs(flags.drain.into()), connections.wait()) => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

async fn serve_metrics(listener: TcpListener, gateway: Arc<Gateway>) {
    loop {
        let (stream, _) = accept(&listener).await;
        let gateway = gateway.clone();
        let service = service_fn(move |_| {
            let mut response = body::Response::new(body::whole(gateway.metrics.text()));
            response
                .headers_mut()
                .insert("content-type", http::HeaderValue::from_static(METRICS_TYPE));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let mut server = http1::Builder::new();
        tokio::spawn(
            server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
    }
}

/// Listens, with room for a burst of clients.
pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// The next connection, whatever fails meanwhile.
pub async fn accept(listener: &TcpListener) -> (tokio::net::TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Raises the limit on descriptors as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the lower limit is the one that counts.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

fn most_connections() -> usize {
    (raise_descriptor_limit() / DESCRIPTORS_PER_CONNECTION).min(MOST_CONNECTIONS) as usize
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(&read_pem(chain)?)
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{chain:?} is not a certificate in PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
        .with_context(|| format!("{key:?} has no unencrypted private key in PEM"))?;
    #[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
    let provider = crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("cannot use --tls-cert with --tls-key")?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}
