//! The MCP server of the coppice command: it gives a model one sandbox, and forks of it.
//!
//! The protocol is the SDK's business. Each tool call is a blocking client of the control socket.

mod clip;
mod diff;
mod edit;
mod files;
mod handover;
mod host;
mod instructions;
mod moves;
mod names;
mod report;
mod run;
mod servers;
mod session;
mod survey;
mod sync;
mod tool;
mod workspace;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_client::Client;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio::task::JoinError;

pub use host::Host;
pub use session::Start;
use session::{Job, Workspaces};
use tool::{Entry, WORKSPACE};

/// How often a client that asked for progress hears that a call goes on.
const PULSE: Duration = Duration::from_secs(2);

/// How long a call waits for the first sandbox. Most clients give up after a minute.
const PATIENCE: Duration = Duration::from_secs(45);
const PREPARING: &str =
    "waiting for the sandbox's image to be prepared and booted, which its first use takes";

/// Serves one client on stdin and stdout, until it leaves.
///
/// `connect` reaches the monitor, and may start it. It is called in the background, since a client
/// gives up on a server that is slow to greet it.
pub fn serve(
    start: Start,
    host: Host,
    connect: impl Fn() -> Result<Client> + Send + Sync + 'static,
) -> Result<()> {
    let mut server = Server::new(start, Some(host), connect);
    let leased = Arc::downgrade(&server.workspaces);
    std::thread::Builder::new().spawn(move || Workspaces::keep_leases(&leased))?;
    let theirs = server.workspaces.clone();
    server.preparation = Some(std::thread::Builder::new().spawn(move || theirs.prepare())?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let served = runtime.block_on(async {
        match server.serve((tokio::io::stdin(), tokio::io::stdout())).await {
            Ok(running) => running.waiting().await.map(drop).context("the server failed"),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(error).context("the client did not open an MCP session"),
        }
    });
    // Calls that are under way end with the process, and so does the lease.
    runtime.shutdown_background();
    served
}

/// The tools, for any transport.
pub struct Server {
    instructions: String,
    tools: Vec<Entry>,
    workspaces: Arc<Workspaces>,
    preparation: Option<JoinHandle<()>>,
    started: Instant,
}

impl Server {
    /// One that calls `connect` whenever it needs the monitor. It has a `host` if it runs on its user's
    /// own computer.
    pub fn new(
        start: Start,
        host: Option<Host>,
        connect: impl Fn() -> Result<Client> + Send + Sync + 'static,
    ) -> Self {
        let mut tools = vec![
            Entry::of::<run::Run>(),
            Entry::of::<run::RunCode>(),
            Entry::of::<files::ReadFile>(),
            Entry::of::<files::WriteFile>(),
            Entry::of::<edit::EditFile>(),
            Entry::of::<files::Search>(),
            Entry::of::<servers::StartServer>(),
            Entry::of::<servers::Logs>(),
            Entry::of::<moves::Checkpoint>(),
            Entry::of::<moves::Rollback>(),
            Entry::of::<moves::Fork>(),
            Entry::of::<moves::Adopt>(),
            Entry::of::<diff::Diff>(),
            Entry::of::<moves::Remove>(),
            Entry::of::<moves::Tree>(),
            Entry::of::<moves::NewWorkspace>(),
        ];
        let folder = host.as_ref().and_then(Host::folder);
        tools.extend(host.is_some().then(Entry::of::<handover::ForwardPort>));
        if folder.is_some() {
            tools.extend([Entry::of::<handover::CopyIn>(), Entry::of::<handover::CopyOut>()]);
        }
        Self {
            instructions: instructions::for_model(&start, folder),
            tools,
            workspaces: Arc::new(Workspaces::new(start, host, Box::new(connect))),
            preparation: None,
            started: Instant::now(),
        }
    }

    fn is_preparing(&self) -> bool {
        self.preparation.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    async fn prepared(&self) {
        while self.is_preparing() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn run(
        &self,
        tool: &Entry,
        arguments: Value,
        job: Arc<Job>,
    ) -> Result<CallToolResult, JoinError> {
        if tokio::time::timeout(PATIENCE, self.prepared()).await.is_err() {
            let seconds = self.started.elapsed().as_secs();
            return Ok(failure(format!(
                "Nothing has run yet: still {PREPARING} ({seconds} s so far). Call again."
            )));
        }
        let call = tool.call;
        let work = move || {
            call(arguments, &job)
                .unwrap_or_else(|error| failure(format!("{:#}", job.explain(error))))
        };
        tokio::task::spawn_blocking(work).await
    }

    /// Progress keeps a client from timing out, and its user from wondering.
    async fn pulse_until_cancelled(&self, context: &RequestContext<RoleServer>) {
        let mut waited = Duration::ZERO;
        while tokio::time::timeout(PULSE, context.ct.cancelled()).await.is_err() {
            waited += PULSE;
            if let Some(token) = context.meta.get_progress_token() {
                let mut progress = ProgressNotificationParam::new(token, waited.as_secs_f64());
                progress.message = self.is_preparing().then(|| PREPARING.into());
                // A client that has left ends the whole server.
                let _ = context.peer.notify_progress(progress).await;
            }
        }
    }
}

/// A failure is a result too, since the model can read those and do better.
fn failure(message: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(clip::text(&message))])
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("coppice", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let definitions = self.tools.iter().map(|tool| tool.definition.clone());
        Ok(ListToolsResult::with_all_items(definitions.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(tool) = self.tools.iter().find(|tool| tool.definition.name == request.name) else {
            let message = format!("there is no tool {:?}", clip::text(&request.name));
            return Err(ErrorData::invalid_params(message, None));
        };
        let mut arguments = request.arguments.unwrap_or_default();
        let handle = match arguments.remove(WORKSPACE) {
            None | Some(Value::Null) => None,
            Some(Value::String(handle)) => Some(handle),
            Some(_) => {
                return Ok(failure(format!("wrong arguments: {WORKSPACE} is a string")).into());
            }
        };
        let job = Arc::new(Job::new(self.workspaces.clone(), handle));
        let work = self.run(tool, Value::Object(arguments), job.clone());
        let failed = |why: String| ErrorData::internal_error(why, None);
        tokio::select! {
            result = work => result.map(Into::into).map_err(|error| failed(error.to_string())),
            () = self.pulse_until_cancelled(&context) => {
                job.cancel();
                Err(failed("the call was cancelled".into()))
            }
        }
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
