//! One client's connection, which ends when it idles, or when a key that it has used is revoked.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::body::{Request, Response};
use crate::gateway::Gateway;
use crate::proxy::BUFFER;
use crate::visit::{Session, Visit};

const TICK: Duration = Duration::from_secs(1);
/// Until it has shown a key or a token, and from then on.
const IDLE_LIMITS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// Finds a client that has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

pub async fn serve<F: Future<Output = Response> + Send + 'static>(
    gateway: Arc<Gateway>,
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    route: fn(Visit, Request) -> F,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    let socket = SockRef::from(&stream).try_clone()?;
    let session = Arc::new(Session::new(gateway.clone(), peer));
    gateway.metrics.connections.inc();
    let conversation = async {
        match tls {
            Some(tls) => converse(&session, tls.accept(stream).await?, route).await,
            None => converse(&session, stream, route).await,
        }
    };
    let ended = tokio::select! {
        ended = conversation => ended,
        () = await_lapse(&session) => Ok(()),
    };
    gateway.metrics.connections.dec();
    let cause = ended.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref());
    if cause.is_some_and(hyper::Error::is_user) {
        // A reply broke off. It is at a reset that E2B's clients ask whether the sandbox is gone.
        let _ = socket.set_linger(Some(Duration::ZERO));
    }
    // An upgrade that never came about would keep its own session alive.
    let unused = session.state.lock().upgraded.take();
    drop(unused);
    ended
}

async fn converse<F: Future<Output = Response> + Send + 'static>(
    session: &Arc<Session>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    route: fn(Visit, Request) -> F,
) -> io::Result<()> {
    let theirs = session.clone();
    let service = service_fn(move |request: Request| {
        let response = route(Visit::new(theirs.clone(), request.method().clone()), request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = http1::Builder::new();
    server.max_buf_size(BUFFER).header_read_timeout(None).title_case_headers(true);
    let mut requests = pin!(server.serve_connection(TokioIo::new(stream), service).with_upgrades());
    let ended = tokio::select! {
        ended = &mut requests => ended,
        () = session.gateway.draining.cancelled() => {
            requests.as_mut().graceful_shutdown();
            requests.await
        }
    };
    ended.map_err(io::Error::other)?;
    let upgraded = session.state.lock().upgraded.take();
    match upgraded {
        Some((work, _visit)) => work.await,
        None => Ok(()),
    }
}

async fn await_lapse(session: &Session) {
    loop {
        tokio::time::sleep(TICK).await;
        let state = session.state.lock();
        let is_idle = state.under_way == 0
            && state.last_served.elapsed() > IDLE_LIMITS[usize::from(state.is_known)];
        if is_idle || state.key.as_ref().is_some_and(|id| session.gateway.keys.is_revoked(id)) {
            return;
        }
    }
}
