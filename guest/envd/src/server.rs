//! Every route.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixListener;

use crate::body::{self, Request, Response, read_json};
use crate::code::Contexts;
use crate::error::{Code, Error, Result};
use crate::process::Processes;
use crate::rpc::{self, Messages, Timing};
use crate::user::User;
use crate::watch::{self, Watchers};
use crate::{filesystem, metrics, transfer, volume};

#[derive(Default)]
struct Server {
    processes: Arc<Processes>,
    watchers: Watchers,
    contexts: Contexts,
}

pub async fn run(listener: UnixListener) -> std::io::Result<()> {
    let server = Arc::new(Server::default());
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            // Descriptors or memory have run out, for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let server = server.clone();
        tokio::spawn(async move {
            let service = service_fn(|request: http::Request<_>| async {
                Ok::<_, Infallible>(server.serve(request.map(body::drained)).await)
            });
            http1::Builder::new().serve_connection(TokioIo::new(connection), service).await
        });
    }
}

impl Server {
    async fn serve(&self, request: Request) -> Response {
        let path = request.uri().path().to_owned();
        if path.starts_with("/process.") || path.starts_with("/filesystem.") {
            let reply = self.serve_rpc(&path, request).await;
            return reply.unwrap_or_else(|error| refusal(&error, &json!(error)));
        }
        self.serve_plain(&path, request).await.unwrap_or_else(|error| {
            refusal(
                &error,
                &json!({"code": error.code.status().as_u16(), "message": error.message}),
            )
        })
    }

    async fn serve_plain(&self, path: &str, request: Request) -> Result<Response> {
        let method = request.method().clone();
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let contexts = &self.contexts;
        match (method.as_str(), &segments[..]) {
            ("GET" | "HEAD", ["health"]) => Ok(body::no_content()),
            ("GET", ["metrics"]) => Ok(body::json(&metrics::sample().await?)),
            ("GET", ["files"]) => transfer::download(request).await,
            ("POST", ["files"]) => transfer::upload(request).await,
            (_, ["volume", kind]) => volume::serve(kind.to_string(), request).await,
            ("POST", ["execute"]) => contexts.execute(read_json(request.into_body()).await?),
            ("POST", ["warm"]) => contexts.warm().await.map(|()| body::no_content()),
            ("GET", ["contexts"]) => Ok(body::json(&contexts.list()?)),
            ("POST", ["contexts"]) => {
                Ok(body::json(&contexts.create(read_json(request.into_body()).await?)?))
            }
            ("DELETE", ["contexts", id]) => contexts.remove(id).map(|()| body::no_content()),
            ("POST", ["contexts", id, "restart"]) => {
                contexts.restart(id).map(|()| body::no_content())
            }
            _ => Err(no_route(path)),
        }
    }

    async fn serve_rpc(&self, path: &str, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let user = || User::of_headers(&head.headers);
        let timing = Timing::of(&head.headers);
        let events = |opened| rpc::reply(opened, timing, json!({"event": {"keepalive": {}}}));
        let Self { processes, watchers, .. } = self;
        let reply: Value = match path {
            "/process.Process/Start" => {
                let request = Messages::first(body).await?;
                let started =
                    user().and_then(|user| processes.start(request, &user, timing.deadline));
                return Ok(events(started));
            }
            "/process.Process/Connect" => {
                return Ok(events(processes.connect(&Messages::first(body).await?)));
            }
            "/process.Process/StreamInput" => {
                let fed = processes.stream_input(Messages::new(body)).await;
                return Ok(events(fed.map(|()| one_message(json!({})))));
            }
            "/process.Process/List" => processes.list(),
            "/process.Process/Update" => processes.resize(&read_json(body).await?)?,
            "/process.Process/SendInput" => processes.send_input(read_json(body).await?).await?,
            "/process.Process/SendSignal" => processes.signal(&read_json(body).await?)?,
            "/process.Process/CloseStdin" => processes.close_stdin(&read_json(body).await?).await?,

            "/filesystem.Filesystem/WatchDir" => {
                let request = Messages::first(body).await?;
                let opened = user().and_then(|user| watch::stream(&request, &user));
                return Ok(rpc::reply(opened, timing, json!({"keepalive": {}})));
            }
            "/filesystem.Filesystem/CreateWatcher" => {
                watchers.create(&read_json(body).await?, &user()?)?
            }
            "/filesystem.Filesystem/GetWatcherEvents" => {
                watchers.events(&read_json(body).await?)?
            }
            "/filesystem.Filesystem/RemoveWatcher" => watchers.remove(&read_json(body).await?)?,
            _ => {
                let name = path.strip_prefix("/filesystem.Filesystem/");
                let operation =
                    name.and_then(filesystem::operation).ok_or_else(|| no_route(path))?;
                let request = read_json(body).await?;
                let user = user()?;
                let done = tokio::task::spawn_blocking(move || operation(&request, &user)).await;
                done.map_err(|error| Code::Internal.because(error))??
            }
        };
        Ok(body::json(&reply))
    }
}

fn one_message(message: Value) -> rpc::Receiver {
    let (sender, receiver) = rpc::channel();
    let _ = sender.try_send(Ok(message));
    receiver
}

fn no_route(path: &str) -> Error {
    Code::NotFound.because(format_args!("there is no route {path:?}"))
}

fn refusal(error: &Error, json: &Value) -> Response {
    let mut response = body::json(json);
    *response.status_mut() = error.code.status();
    response
}
