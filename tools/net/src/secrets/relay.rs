//! One connection's requests, from the guest to a secret's host, and their replies.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use coppice_uplink::link::{Denial, Report};
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1 as client;
use hyper::ext::ReasonPhrase;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpStream, UnixStream};

use super::mask::{Mask, Masked};
use super::{Shared, Site, request, tls};

/// For each direction of each of the two connections, and so also the longest head.
const BUFFER: usize = 128 << 10;

type Reply = Response<Either<Masked, Full<Bytes>>>;

struct Connection {
    shared: Arc<Shared>,
    site: Site,
    /// What the server's certificate was checked against.
    ca: Option<String>,
    /// Or why nothing is to be sent.
    sender: Result<tokio::sync::Mutex<client::SendRequest<Incoming>>>,
    /// The guest's side and the server's, once they have agreed on another protocol.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

pub async fn run(shared: Arc<Shared>, site: Site, guest: OwnedFd, server: OwnedFd) {
    // Both sides see it end, and any failure that the guest did not cause has been reported.
    let _ = relay(shared, site, guest, server).await;
}

async fn relay(shared: Arc<Shared>, site: Site, guest: OwnedFd, server: OwnedFd) -> Result<()> {
    let guest = UnixStream::from_std(guest.into())?;
    let server = TcpStream::from_std(server.into())?;
    let authority = shared.authority.lock().clone().context("there is no authority")?;
    let ca = shared.secrets_for(&site).into_iter().find_map(|(_, secret)| secret.ca);
    let upstream = async {
        let server = TokioIo::new(tls::connect(&site.name, ca.as_deref(), server).await?);
        let mut builder = client::Builder::new();
        anyhow::Ok(builder.preserve_header_case(true).max_buf_size(BUFFER).handshake(server).await?)
    };
    let (sender, upstream) = match upstream.await {
        Ok((sender, upstream)) => (Ok(sender.into()), Some(upstream.with_upgrades())),
        Err(error) => (Err(error), None),
    };
    let guest = tls::acceptor(&authority, &site.name)?.accept(guest).await?;

    let connection = Connection { shared, site, ca, sender, upgrade: Mutex::default() };
    let service = service_fn(|request| connection.answer(request));
    let mut builder = server::Builder::new();
    builder
        .preserve_header_case(true)
        .max_buf_size(BUFFER)
        .auto_date_header(false)
        .half_close(true);
    let mut downstream =
        Box::pin(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
    match upstream {
        None => downstream.await?,
        Some(upstream) => tokio::select! {
            served = &mut downstream => served?,
            _ = upstream => {
                // The guest hears of the server's end once the reply under way is through.
                if connection.upgrade.lock().is_none() {
                    downstream.as_mut().graceful_shutdown();
                }
                downstream.await?;
            }
        },
    }
    let upgrade = connection.upgrade.lock().take();
    if let Some((guest, server)) = upgrade {
        let mut guest = TokioIo::new(guest.await?);
        let mut server = TokioIo::new(server.await?);
        tokio::io::copy_bidirectional(&mut guest, &mut server).await?;
    }
    Ok(())
}

impl Connection {
    async fn answer(&self, request: Request<Incoming>) -> Result<Reply, Infallible> {
        Ok(self.forward(request).await.unwrap_or_else(|error| self.refuse(format!("{error:#}"))))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Reply> {
        let mut sender = self.sender.as_ref().map_err(|error| anyhow!("{error:#}"))?.lock().await;
        sender.ready().await.context("it has closed the connection")?;
        let guests_upgrade = upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        request::check_host(&head, &self.site.name)?;
        let secrets = self.shared.secrets_for(&self.site);
        let is_checked = secrets.iter().all(|(_, secret)| secret.ca == self.ca);
        ensure!(is_checked, "its secrets differ in their ca, or that has just changed");
        let used = request::fill_in(&mut head, &secrets)?;
        for secret in used.names {
            self.shared.report(Report::Used { secret, target: self.site.label() })?;
        }

        let sent = sender.send_request(Request::from_parts(head, body));
        let mut response = sent.await.context("it gave no reply")?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = Some((guests_upgrade, upgrade::on(&mut response)));
        }
        let values = secrets.into_iter().map(|(_, secret)| secret.value.into());
        let mask = Mask::new(values.chain(used.encoded));
        mask.cover_headers(response.headers_mut());
        response.extensions_mut().remove::<ReasonPhrase>();
        Ok(response.map(|body| Either::Left(Masked { body, mask })))
    }

    fn refuse(&self, reason: String) -> Reply {
        let target = self.site.label();
        let text = format!("Coppice could not pass this request on to {target}: {reason}\n");
        // A link that has closed is noticed by its reader.
        let _ = self.shared.report(Report::Denied(Denial { lookup: false, target, reason }));
        let mut reply = Response::new(Either::Right(text.into()));
        *reply.status_mut() = StatusCode::BAD_GATEWAY;
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        reply
    }
}
