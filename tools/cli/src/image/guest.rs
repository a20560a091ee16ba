//! The sandboxes in which a build changes a disk.

use std::fs;
use std::io::{self, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_api::{
    CheckpointRequest, CreateRequest, ExecRequest, Network, NetworkRequest, Outcome, SnapshotId,
    routes,
};
use coppice_client::{Client, Endpoint, Event};
use coppice_protocol::{INIT, Resource};

use super::library::{Description, Library, SCRATCH, random_key};
use super::undo::Undo;
use crate::helper::Helper;
use crate::output::relay;
use crate::throwaway::Throwaways;

/// Makes a build's guests, which end with it.
pub struct Guests<'a> {
    library: &'a Library,
    undo: &'a Undo,
    endpoint: Endpoint,
    network: Option<Network>,
    sandboxes: Throwaways,
}

impl<'a> Guests<'a> {
    pub fn new(
        library: &'a Library,
        undo: &'a Undo,
        client: &Client,
        network: Option<Network>,
    ) -> Result<Self> {
        let sandboxes = Throwaways::new(client, "build")?;
        Ok(Self { library, undo, endpoint: client.endpoint().clone(), network, sandboxes })
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.endpoint)?)
    }

    /// With no warm-up, so that no server holds files open or sees half a change.
    /// That takes an image of its own, which goes as soon as the sandbox is there.
    pub fn boot(&mut self, image: &Description) -> Result<Guest> {
        ensure!(image.rootfs.is_some(), "the image to start from has no disk");
        // Once it is there, the sandbox keeps the disk under it by itself.
        let _hold = self.library.hold()?;
        let bare = Description { warm: None, user: None, ..image.clone() };
        let name = format!("{SCRATCH}{}", random_key());
        let library = self.library.clone();
        let written = name.clone();
        self.undo.make(
            || self.library.write(&name, &bare.encode()?),
            move || {
                let _ = fs::remove_file(library.path(&written));
                library.remove_golden(|image| image == written);
            },
        )?;
        let created = self.create(CreateRequest { image: Some(name), ..CreateRequest::default() });
        let (mut guest, golden) = created.map_err(|error| self.library.explain(error))?;
        if let Some(golden) = golden {
            guest.client.call(routes::DELETE_SNAPSHOT.at([&golden.to_string()]), &())?;
        }
        self.undo.take_back();
        guest.init(&["disk", "discard"]).map(|_| guest)
    }

    pub fn restore(&mut self, snapshot: SnapshotId) -> Result<Guest> {
        let request = CreateRequest { snapshot: Some(snapshot.to_string()), ..Default::default() };
        self.create(request).map(|(guest, _)| guest)
    }

    /// Also returns the snapshot that it starts from.
    fn create(&mut self, request: CreateRequest) -> Result<(Guest, Option<SnapshotId>)> {
        let network = self.network.clone();
        let sandbox =
            self.sandboxes.create(CreateRequest { network: network.clone(), ..request })?;
        let guest = Guest { client: self.connect()?, id: sandbox.id.to_string(), network };
        Ok((guest, sandbox.snapshot))
    }
}

/// Where an archive's files go. By default they have the archive's owners and modes.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub path: &'a str,
    pub owner: Option<&'a str>,
    pub mode: Option<u32>,
}

impl<'a> Placement<'a> {
    pub fn at(path: &'a str) -> Self {
        Self { path, owner: None, mode: None }
    }
}

pub struct Guest {
    pub id: String,
    client: Client,
    network: Option<Network>,
}

impl Guest {
    /// Runs one of init's own commands, which need nothing of the image. Returns its output.
    pub fn init(&mut self, words: &[&str]) -> Result<String> {
        let reply = self.client.call(routes::EXEC.at([&self.id]), &init_request(words))?;
        let why = reply.stderr.trim().trim_start_matches("coppice-init: ");
        check(&reply).with_context(|| format!("in the sandbox: {why}"))?;
        Ok(reply.stdout)
    }

    pub fn make_folder(&mut self, path: &str) -> Result<()> {
        // With no input, that is all that unpacking does.
        self.init(&["files", "unpack", path]).map(drop)
    }

    /// All of its output goes to stderr, since stdout is for our result.
    pub fn run(&mut self, request: &ExecRequest, is_offline: bool) -> Result<()> {
        let Some(network) = self.network.clone() else {
            return self
                .stream(request)
                .map_err(|error| anyhow!("{error:#} (it had no --network)"));
        };
        self.set_network(if is_offline { Network::Word("none".into()) } else { network })?;
        self.stream(request)
    }

    pub fn checkpoint(&mut self, request: &CheckpointRequest) -> Result<SnapshotId> {
        Ok(self.client.call(routes::CHECKPOINT.at([&self.id]), request)?.id)
    }

    /// Takes an archive such as [`Self::gather`] gives.
    pub fn install(
        &self,
        placement: Placement,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send,
    ) -> Result<()> {
        let owner = placement.owner.unwrap_or("-");
        let mode = placement.mode.map_or("-".into(), |mode| format!("{mode:o}"));
        self.helper(&["build", "install", placement.path, owner, &mode])?.feed(write)
    }

    pub fn gather(&self, patterns: &[String], exclude: &[String]) -> Result<Helper> {
        let exclude = exclude.join("\n");
        let mut words = vec!["build", "gather", &exclude];
        words.extend(patterns.iter().map(String::as_str));
        self.helper(&words)
    }

    fn helper(&self, words: &[&str]) -> Result<Helper> {
        Helper::start(Client::connect(self.client.endpoint())?, &self.id, init_request(words))
    }

    fn set_network(&mut self, network: Network) -> Result<()> {
        let request = NetworkRequest { network, add: None };
        Ok(self.client.call(routes::SET_NETWORK.at([&self.id]), &request).map(drop)?)
    }

    fn stream(&self, request: &ExecRequest) -> Result<()> {
        let client = Client::connect(self.client.endpoint())?;
        let mut call = client.open(routes::EXEC.at([&self.id]), request)?;
        loop {
            match call.receive()? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => relay(io::stderr(), &bytes)?,
                Event::End(reply) => return check(&reply),
            }
        }
    }
}

fn init_request(words: &[&str]) -> ExecRequest {
    let argv = [INIT].iter().chain(words).map(|&word| word.into()).collect();
    ExecRequest { argv: Some(argv), cwd: Some("/".into()), ..ExecRequest::default() }
}

/// Fails unless a call succeeded.
fn check(outcome: &Outcome) -> Result<()> {
    if let Some(cause) = &outcome.guest_failure {
        bail!("the guest failed: {cause}");
    }
    ensure!(!outcome.out_of_memory, "it ran out of memory: give more --memory");
    ensure!(outcome.exceeded != Some(Resource::Disk), "the disk is full: give more --disk");
    ensure!(outcome.exit_code == 0, "it exited with status {}", outcome.exit_code);
    Ok(())
}
