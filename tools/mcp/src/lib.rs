//! The MCP server of the coppice command: it gives a model one sandbox, and forks of it.
//!
//! The protocol is the SDK's business. Each tool call is a blocking client of the control socket.

mod clip;
mod files;
mod moves;
mod run;
mod session;
mod tool;

use std::sync::Arc;
use std::time::Duration;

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

pub use session::Start;
use session::{Job, Sessions};
use tool::Entry;

/// How often a client that asked for progress hears that a call goes on.
const PULSE: Duration = Duration::from_secs(2);

const INSTRUCTIONS: &str = "These tools work in a sandbox: a Linux virtual machine of your own, \
    apart from the user's computer. Any change to it can be undone in an instant, running programs \
    included. Take a `checkpoint` before a risky step, and `rollback` if it goes wrong; or give \
    `atomic` to one command. To compare approaches, `fork` it and try one in each copy. What a \
    sandbox has sent over the network is never undone.";

/// Serves one client on stdin and stdout, until it leaves.
///
/// `connect` reaches the monitor, and may start it. It is not called before the first tool call,
/// since a client gives up on a server that is slow to greet it.
pub fn serve(
    start: Start,
    connect: impl Fn() -> Result<Client> + Send + Sync + 'static,
) -> Result<()> {
    let server = Server {
        instructions: format!("{INSTRUCTIONS} {}", start.describe()),
        tools: vec![
            Entry::of::<run::Run>(),
            Entry::of::<run::RunCode>(),
            Entry::of::<files::ReadFile>(),
            Entry::of::<files::WriteFile>(),
            Entry::of::<moves::Checkpoint>(),
            Entry::of::<moves::Rollback>(),
            Entry::of::<moves::Fork>(),
            Entry::of::<moves::Remove>(),
            Entry::of::<moves::Tree>(),
        ],
        sessions: Arc::new(Sessions::new(start, Box::new(connect))),
    };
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

struct Server {
    instructions: String,
    tools: Vec<Entry>,
    sessions: Arc<Sessions>,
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
        let job = Arc::new(Job::new(self.sessions.clone()));
        let work = tokio::task::spawn_blocking({
            let (call, job) = (tool.call, job.clone());
            let arguments = Value::Object(request.arguments.unwrap_or_default());
            // A failure is a result too, since the model can read those and do better.
            move || {
                call(arguments, &job).unwrap_or_else(|error| {
                    let message = clip::text(&format!("{:#}", job.explain(error)));
                    CallToolResult::error(vec![ContentBlock::text(message)])
                })
            }
        });
        let failed = |why: String| ErrorData::internal_error(why, None);
        tokio::select! {
            result = work => result.map(Into::into).map_err(|error| failed(error.to_string())),
            () = pulse_until_cancelled(&context) => {
                job.cancel();
                Err(failed("the call was cancelled".into()))
            }
        }
    }
}

/// Progress keeps a client from timing out, as it might while an image boots for the first time.
async fn pulse_until_cancelled(context: &RequestContext<RoleServer>) {
    let mut waited = Duration::ZERO;
    while tokio::time::timeout(PULSE, context.ct.cancelled()).await.is_err() {
        waited += PULSE;
        if let Some(token) = context.meta.get_progress_token() {
            let progress = ProgressNotificationParam::new(token, waited.as_secs_f64());
            // A client that has left ends the whole server.
            let _ = context.peer.notify_progress(progress).await;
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
