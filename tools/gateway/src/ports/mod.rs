//! Requests for a server inside a sandbox: a user's own, or `coppice-envd`.

mod signature;

use std::sync::Arc;

use coppice_api::routes::GET_SANDBOX;
use coppice_api::{Error, ErrorKind, Result, SandboxInfo, bad_request};
use http::HeaderMap;
use http::header::{CONTENT_SECURITY_POLICY, HOST, HeaderValue};

use crate::address::Address;
use crate::body::{self, Request, Response};
use crate::guest::{self, ENVD_PORT};
use crate::keys::{Key, Keys, Scope};
use crate::tenant::Tenant;
use crate::visit::{Visit, header};
use crate::{e2b, labels};
use signature::Signature;

/// Where E2B's clients look for the code interpreter. `coppice-envd` serves that too.
const INTERPRETER_PORT: u16 = 49999;
const SANDBOX_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const ACCESS_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const API_KEY: &str = "x-api-key";

pub fn is_for_a_sandbox(request: &Request) -> bool {
    let headers = request.headers();
    header(headers, "host").and_then(Address::of_host).is_some()
        || headers.contains_key(SANDBOX_HEADER)
        || request.uri().path() == signature::PATH
}

pub async fn serve(visit: &mut Visit, request: Request) -> Result<Response> {
    visit.route = "envd";
    let gateway = visit.gateway().clone();
    let (mut head, body) = request.into_parts();
    let destination = destination(&head.headers)?;
    let port = destination.as_ref().map_or(ENVD_PORT, |(port, _)| *port);
    let is_envd = [ENVD_PORT, INTERPRETER_PORT].contains(&port);
    let signature = if port == ENVD_PORT { Signature::of(&head)? } else { None };
    let (address, key) = match (destination, signature) {
        (destination, Some(signature)) => {
            let (address, key) = signature.check(&gateway, destination.map(|(_, it)| it)).await?;
            (address, Some((key, Scope::Traffic)))
        }
        (Some((_, address)), None) => {
            // E2B's clients send only the lesser token when they manage contexts, which runs no code.
            let is_traffic = !is_envd || head.uri.path().starts_with("/contexts");
            let key = token_key(&gateway.keys, &head.headers, &address, is_traffic);
            (address, key)
        }
        (None, None) => return Err(no_token(true)),
    };
    visit.sandbox = Some(address.sandbox);
    visit.route = if is_envd { "envd" } else { "port" };
    let (tenant, sandbox) = match key {
        Some((key, scope)) => {
            let tenant = visit.admit(key, scope)?.tenant;
            let sandbox = describe(&tenant, &address).await?;
            (tenant, sandbox)
        }
        None if is_envd => return Err(no_token(true)),
        None => find_public(visit, &address).await?,
    };
    if is_envd && !sandbox.labels.contains_key(labels::TEMPLATE) {
        return Err(Error::deleted());
    } else if labels::is_paused(&sandbox) {
        // To ask whether it runs is no reason to resume it.
        let is_probe = is_envd && head.uri.path() == "/health";
        if is_probe || !labels::is_set(&sandbox, labels::AUTO_RESUME) {
            return Err(Error::deleted());
        }
        e2b::resume(&tenant, &sandbox).await?;
    }

    remove_credentials(&gateway.keys, &mut head.headers);
    if let Some(mask) = sandbox.labels.get(labels::HOST) {
        let host = mask.replace("${PORT}", &port.to_string());
        head.headers.insert(HOST, host.try_into().map_err(bad_request)?);
    }
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    head.uri = guest::uri(sandbox.id, if is_envd { ENVD_PORT } else { port }, path)?;
    let pool = if is_envd { &tenant.guests.envd } else { &tenant.guests.servers };
    let mut response =
        visit.forward(pool, http::Request::from_parts(head, body::boxed(body))).await?;
    if is_envd {
        // A signed URL may be on the API's origin, and the guest chooses what it returns.
        response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    Ok(response)
}

fn destination(headers: &HeaderMap) -> Result<Option<(u16, Address)>> {
    if let Some(found) = header(headers, "host").and_then(Address::of_host) {
        return Ok(Some(found));
    }
    let Some(id) = header(headers, SANDBOX_HEADER) else { return Ok(None) };
    let address = id.parse().map_err(|_| bad_request(format_args!("{id:?} is no sandbox's id")))?;
    let port = header(headers, PORT_HEADER).map_or(Ok(ENVD_PORT), str::parse);
    Ok(Some((port.map_err(|_| bad_request("a port is 1 to 65535"))?, address)))
}

/// The key behind whatever token of the request opens this sandbox, and how much that opens.
fn token_key(
    keys: &Keys,
    headers: &HeaderMap,
    address: &Address,
    is_traffic: bool,
) -> Option<(Key, Scope)> {
    let check = |name, scope| {
        Some((keys.check_token(header(headers, name)?, address.sandbox, scope)?, scope))
    };
    let whole_key = || Some((keys.check(header(headers, API_KEY)?)?, Scope::Everything));
    let traffic = || check(TRAFFIC_TOKEN, Scope::Traffic).filter(|_| is_traffic);
    let found = check(ACCESS_TOKEN, Scope::Everything).or_else(whole_key).or_else(traffic);
    found.filter(|(key, _)| key.tenant == address.tenant)
}

/// A guest's server may have uses of its own for two of these headers.
fn remove_credentials(keys: &Keys, headers: &mut HeaderMap) {
    headers.remove(TRAFFIC_TOKEN);
    for name in [ACCESS_TOKEN, API_KEY, "authorization"] {
        let is_ours = |value: &HeaderValue| {
            let last_word = value.to_str().ok().and_then(|text| text.rsplit(' ').next());
            last_word.is_some_and(|text| keys.is_ours(text))
        };
        if headers.get_all(name).iter().any(is_ours) {
            headers.remove(name);
        }
    }
}

/// One that is private looks like one that is not there.
async fn find_public(visit: &mut Visit, address: &Address) -> Result<(Arc<Tenant>, SandboxInfo)> {
    let tenant = visit.gateway().visited_tenant(&address.tenant).ok_or_else(|| no_token(false))?;
    let permit = tenant.visitors.admit()?;
    match describe(&tenant, address).await {
        Ok(sandbox) if labels::is_set(&sandbox, labels::PUBLIC) => {
            visit.admit_visitor(&tenant, permit);
            Ok((tenant, sandbox))
        }
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
        _ => Err(no_token(false)),
    }
}

async fn describe(tenant: &Tenant, address: &Address) -> Result<SandboxInfo> {
    tenant.monitor.call(GET_SANDBOX.at([&address.sandbox.to_string()]), &()).await
}

fn no_token(is_envd: bool) -> Error {
    if is_envd {
        return ErrorKind::Unauthorized.because("this needs the sandbox's access token");
    }
    ErrorKind::Forbidden
        .because("there is no such public sandbox: send its token in E2B-Traffic-Access-Token")
}
