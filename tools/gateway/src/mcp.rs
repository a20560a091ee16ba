//! `/mcp`: the MCP server, over streamable HTTP. It keeps no session, since a workspace is wholly in
//! its monitor.

use std::sync::Arc;

use coppice_api::{CreateRequest, Network, Result, bad_request};
use coppice_client::Client;
use coppice_mcp::{Server, Start};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;

use crate::body::{self, Request, Response};
use crate::visit::Visit;

/// What new workspaces start from. It is in the URL, so the user chooses it and not the model.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Query {
    image: Option<String>,
    snapshot: Option<String>,
    network: Option<String>,
}

pub async fn serve(visit: &mut Visit, request: Request) -> Result<Response> {
    visit.route = "/mcp";
    let tenant = visit.authenticate(request.headers())?.tenant;
    let query = serde_urlencoded::from_str(request.uri().query().unwrap_or_default());
    let Query { image, snapshot, network } = query.map_err(bad_request)?;
    let network = network.map(|text| match text.as_str() {
        "none" | "open" => Network::Word(text),
        _ => Network::List(text.split(',').map(Into::into).collect()),
    });
    let network = network.map(|network| tenant.permit(network)).transpose()?;
    let start = Box::new(CreateRequest { image, snapshot, network, ..CreateRequest::default() });

    let process = tenant.monitor.process.clone();
    process.connect().await?;
    let server = move || {
        let process = process.clone();
        let connect = move || Ok(Client::connect(process.socket())?);
        Ok(Server::new(Start::Stateless(start.clone()), None, connect))
    };
    // A page that rebinds a name to this host has no key.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .disable_allowed_hosts();
    let service =
        StreamableHttpService::new(server, Arc::new(NeverSessionManager::default()), config);
    Ok(service.handle(request).await.map(body::boxed))
}
