//! Requests to nodes and gateways.

use std::collections::{HashMap, HashSet};
use std::error::Error as _;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use coppice_api::{Error, ErrorKind, bad_request};
use coppice_gateway::body::{self, Body};
use coppice_gateway::monitor;
use coppice_gateway::proxy::BUFFER;
use http::header::{CONTENT_LENGTH, HeaderMap};
use http::{Response, Uri};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;

use crate::members::{Member, Members, Standing, StoreId};
use crate::messages::{
    CLOSED, LAST_DEPARTURE, LATEST_ENTRY, MOVED_TO, Message, NOT_HERE, PEER_PORT, STORE, TENANT,
};
use crate::tls;

/// How long a question that takes no work may take.
pub const BRIEF: Duration = Duration::from_secs(5);
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const MOST_IDLE: usize = 64;
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
/// How long what has been sent may go unacknowledged.
const UNACKNOWLEDGED: Duration = Duration::from_secs(120);

/// Why a peer gave no answer of the kind that was asked for.
pub enum Failure {
    /// It has done nothing. It `is_absent` if its host said that nothing listens there.
    Unreached {
        cause: String,
        is_absent: bool,
    },
    /// It may have done all of it.
    Broken(String),
    /// It has done nothing, since it does not have the sandbox.
    NotHere {
        moved_to: Option<StoreId>,
        news: News,
    },
    Refused(Error),
}

/// What a node adds to a reply, by which a search can tell that it may have missed something.
#[derive(Default)]
pub struct News {
    pub last_departure: Option<Duration>,
    pub latest_entry: Option<i64>,
}

/// All of this process's peers.
pub struct Peers {
    connector: TlsConnector,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    nodes: HashMap<StoreId, Peer>,
    gateways: HashMap<IpAddr, Peer>,
    fenced: HashSet<StoreId>,
}

#[derive(Clone)]
struct Peer {
    client: legacy::Client<Connector, Body>,
    ip: IpAddr,
    /// Ends all of its connections.
    cut: CancellationToken,
}

#[derive(Clone)]
struct Connector {
    tls: TlsConnector,
    ip: IpAddr,
    name: &'static str,
    cut: CancellationToken,
}

/// One peer, on behalf of one tenant.
pub struct Line<'a> {
    peer: Result<Peer, String>,
    store: Option<StoreId>,
    tenant: &'a str,
}

impl Peers {
    pub fn new(connector: TlsConnector) -> Self {
        Self { connector, state: Mutex::default() }
    }

    pub fn node<'a>(&self, member: &Member, tenant: &'a str) -> Line<'a> {
        let mut state = self.state.lock();
        let peer = match member.ip() {
            _ if !member.is_alive() || state.fenced.contains(&member.store) => {
                Err(format!("{} has been given up for lost", member.node))
            }
            None => Err(format!("{} has no pod", member.node)),
            Some(ip) => {
                let peer =
                    state.nodes.entry(member.store).or_insert_with(|| self.peer(ip, tls::NODE));
                if peer.ip != ip {
                    peer.cut.cancel();
                    *peer = self.peer(ip, tls::NODE);
                }
                Ok(peer.clone())
            }
        };
        Line { peer, store: Some(member.store), tenant }
    }

    pub fn gateway<'a>(&self, ip: IpAddr, tenant: &'a str) -> Line<'a> {
        let mut state = self.state.lock();
        let peer = state.gateways.entry(ip).or_insert_with(|| self.peer(ip, tls::GATEWAY));
        Line { peer: Ok(peer.clone()), store: None, tenant }
    }

    /// Ends every connection to a store, and makes no other.
    pub fn fence(&self, store: StoreId) {
        let mut state = self.state.lock();
        state.fenced.insert(store);
        if let Some(peer) = state.nodes.remove(&store) {
            peer.cut.cancel();
        }
    }

    pub fn is_fenced(&self, store: StoreId) -> bool {
        self.state.lock().fenced.contains(&store)
    }

    /// Fences the stores that have been given up, and forgets the peers that have gone.
    pub fn follow(&self, members: &Members) {
        for member in members.all.iter().filter(|member| member.standing != Standing::Alive) {
            self.fence(member.store);
        }
        let mut state = self.state.lock();
        state.nodes.retain(|store, _| members.get(*store).is_some());
        state.gateways.retain(|ip, _| members.gateways.contains(ip));
    }

    fn peer(&self, ip: IpAddr, name: &'static str) -> Peer {
        let cut = CancellationToken::new();
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_LIMIT);
        builder.pool_max_idle_per_host(MOST_IDLE).http1_max_buf_size(BUFFER);
        let client =
            builder.build(Connector { tls: self.connector.clone(), ip, name, cut: cut.clone() });
        Peer { client, ip, cut }
    }
}

impl Line<'_> {
    /// The reply, whatever its status, unless that says that nothing was done.
    pub async fn send(
        &self,
        mut request: http::Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        let unreached = |cause| Failure::Unreached { cause, is_absent: false };
        let peer = self.peer.clone().map_err(unreached)?;
        let text = |text: &str| text.parse().map_err(|error| Failure::Refused(bad_request(error)));
        request.headers_mut().insert(TENANT, text(self.tenant)?);
        if let Some(store) = self.store {
            request.headers_mut().insert(STORE, text(&store.to_string())?);
        }
        let response = peer.client.request(request).await.map_err(|error| explain(&error))?;
        match response.status() {
            CLOSED => Err(unreached("the node is not open for that".into())),
            NOT_HERE => Err(Failure::NotHere {
                moved_to: parse_header(response.headers(), MOVED_TO),
                news: News::of(response.headers()),
            }),
            _ => Ok(response),
        }
    }

    /// Sends a message, and returns its reply unread if that is a success.
    pub async fn open<Q: Serialize, R>(
        &self,
        message: &Message<Q, R>,
        request: &Q,
    ) -> Result<Response<Incoming>, Failure> {
        let refused = |error| Failure::Refused(bad_request(error));
        let json = serde_json::to_vec(request).map_err(refused)?;
        let request = monitor::request("POST", message.path).header(CONTENT_LENGTH, json.len());
        let request = request
            .body(body::whole(json))
            .map_err(|error| Failure::Refused(bad_request(error)))?;
        let response = self.send(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(Failure::Refused(monitor::refusal(&read(response).await?)))
    }

    pub async fn ask<Q: Serialize, R: DeserializeOwned>(
        &self,
        message: &Message<Q, R>,
        request: &Q,
    ) -> Result<R, Failure> {
        let json = read(self.open(message, request).await?).await?;
        serde_json::from_slice(&json).map_err(|error| Failure::Broken(error.to_string()))
    }
}

/// Gives up on a peer that takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = |_| Failure::Broken(format!("it has not answered in {} s", limit.as_secs()));
    tokio::time::timeout(limit, work).await.map_err(late)?
}

pub async fn read(response: Response<Incoming>) -> Result<bytes::Bytes, Failure> {
    monitor::read(response).await.map_err(|error| Failure::Broken(error.to_string()))
}

pub fn parse_header<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

impl News {
    pub fn of(headers: &HeaderMap) -> Self {
        Self {
            last_departure: parse_header(headers, LAST_DEPARTURE).map(Duration::from_millis),
            latest_entry: parse_header(headers, LATEST_ENTRY),
        }
    }
}

fn explain(error: &legacy::Error) -> Failure {
    let cause = error.source().unwrap_or(error);
    if error.is_connect() {
        let kind = cause.downcast_ref().map(io::Error::kind);
        let is_absent = kind == Some(io::ErrorKind::ConnectionRefused);
        return Failure::Unreached { cause: cause.to_string(), is_absent };
    }
    match cause.downcast_ref::<hyper::Error>() {
        Some(cause) if cause.is_user() => Failure::Refused(bad_request(cause)),
        _ => Failure::Broken(cause.to_string()),
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let unavailable = |why: String| ErrorKind::Unavailable.because(why);
        match failure {
            Failure::Refused(error) => error,
            Failure::Unreached { cause, .. } => {
                unavailable(format!("a node does not answer: {cause}"))
            }
            Failure::NotHere { .. } => {
                unavailable("the sandbox is on its way to another node".into())
            }
            Failure::Broken(cause) => unavailable(format!(
                "a node was lost during this request, which may have been carried out in part: {cause}"
            )),
        }
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<UnixStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let this = self.clone();
        Box::pin(async move { tokio::time::timeout(BRIEF, this.connect()).await? })
    }
}

impl Connector {
    /// A task carries the bytes, so that a fence ends a connection whoever has it by then.
    async fn connect(self) -> io::Result<TokioIo<UnixStream>> {
        let stream = TcpStream::connect((self.ip, PEER_PORT)).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        SockRef::from(&stream).set_tcp_user_timeout(Some(UNACKNOWLEDGED))?;
        let name = ServerName::try_from(self.name).map_err(io::Error::other)?;
        let mut encrypted = self.tls.connect(name, stream).await?;
        let (ours, mut plain) = UnixStream::pair()?;
        tokio::spawn(self.cut.run_until_cancelled_owned(async move {
            tokio::io::copy_bidirectional_with_sizes(&mut plain, &mut encrypted, 64 << 10, 64 << 10)
                .await
        }));
        Ok(TokioIo::new(ours))
    }
}
