//! HTTP to the granted origins, and no other use of the network.

use coppice_wasm_wire::{Capability, Origin};
use http::uri::{Scheme, Uri};
use wasmtime::Result;
use wasmtime::component::{Linker, Resource, Val};
use wasmtime_wasi::WasiView;
use wasmtime_wasi_http::p2::bindings::http::outgoing_handler::Host as _;
use wasmtime_wasi_http::{
    Error, RequestOptions, WasiBody, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks, WasiHttpView,
};

use super::{Halt, Host, WASI};

const MAX_HEADERS: usize = 32 << 10;

pub struct Network {
    http: WasiHttpCtx,
    gate: Gate,
}

struct Gate {
    granted: Vec<Origin>,
    /// A hook cannot end the call, so it leaves this for one who can.
    refused: Option<String>,
}

impl Network {
    pub fn new(granted: Vec<Origin>) -> Self {
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(MAX_HEADERS);
        Self { http, gate: Gate { granted, refused: None } }
    }
}

impl WasiHttpView for Host {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        let Network { http, gate } = &mut self.network;
        WasiHttpCtxView { ctx: http, hooks: gate, table: self.wasi.ctx().table }
    }
}

type Later<T> = Box<dyn Future<Output = Result<T, Error>> + Send>;

impl WasiHttpHooks for Gate {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        options: Option<RequestOptions>,
        done: Later<()>,
    ) -> Later<(http::Response<WasiBody>, Later<()>)> {
        let uri = request.uri();
        if origin(uri).is_some_and(|origin| self.granted.contains(&origin)) {
            return wasmtime_wasi_http::default_hooks().send_request(request, options, done);
        }
        // Without the path or query, which may hold secrets that do not belong in a log.
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default();
        self.refused = Some(format!("{}://{server}", uri.scheme_str().unwrap_or_default()));
        Box::new(async { Err(Error::HttpRequestDenied) })
    }
}

/// The whole authority is what gets resolved, so it must be a host and a port and no more.
fn origin(uri: &Uri) -> Option<Origin> {
    let tls = uri.scheme() == Some(&Scheme::HTTPS);
    let authority = uri.authority()?;
    let port = match authority.as_str().strip_prefix(authority.host())? {
        "" if tls => 443,
        "" => 80,
        rest => rest.strip_prefix(':')?.parse().ok()?,
    };
    Some(Origin { tls, host: authority.host().to_ascii_lowercase(), port })
}

pub fn guard(linker: &mut Linker<Host>) -> Result<()> {
    let mut handler = linker.instance(&format!("wasi:http/outgoing-handler@{WASI}"))?;
    handler.func_wrap("handle", |mut store, (request, options): (Resource<_>, _)| {
        let host = store.data_mut();
        let response = host.http().handle(request, options);
        match (host.network.gate.refused.take(), response) {
            (Some(origin), _) => Err(Halt::denied(Capability::Http, &origin)),
            (None, Ok(response)) => Ok((Ok(response),)),
            (None, Err(error)) => Ok((Err(error.downcast()?),)),
        }
    })?;
    for (interface, function) in [
        ("tcp-create-socket", "create-tcp-socket"),
        ("udp-create-socket", "create-udp-socket"),
        ("ip-name-lookup", "resolve-addresses"),
    ] {
        let mut interface = linker.instance(&format!("wasi:sockets/{interface}@{WASI}"))?;
        interface.func_new(function, move |_, _, arguments, _| {
            let target = if let [_, Val::String(name)] = arguments { name } else { function };
            Err(Halt::denied(Capability::Socket, target))
        })?;
    }
    Ok(())
}
