//! `coppice image`: the images that sandboxes start from. These doc comments are the help text.

mod build;
mod convert;
mod dockerfile;
mod guest;
mod library;
mod remove;
mod steps;
mod template;
mod undo;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use coppice_api::routes;
use coppice_client::Endpoint;
use serde_json::{Value, json};

use crate::output::{Output, escape, table};
use crate::{monitor, values};
use library::{Description, Library};

#[derive(Subcommand)]
pub enum Command {
    /// Make an image from one in a container registry, and print its name
    Pull {
        /// [HOST[:PORT]/]REPOSITORY[:TAG][@DIGEST]. With no host, it is on Docker Hub
        #[arg(value_name = "REF")]
        reference: String,
        /// Use no TLS, as on loopback
        #[arg(long)]
        plain_http: bool,
        #[command(flatten)]
        naming: Naming,
        #[command(flatten)]
        settings: Settings,
    },
    /// Make an image from an OCI layout or what `docker save` wrote, and print its name
    Import {
        /// A folder, a tar archive (plain, gzip or zstd), or - for stdin
        path: PathBuf,
        /// Which of the images in it, such as app:v2
        #[arg(long = "ref", value_name = "REF")]
        reference: Option<String>,
        #[command(flatten)]
        naming: Naming,
        #[command(flatten)]
        settings: Settings,
    },
    /// Make an image from a Dockerfile or by running commands, warm it up, and print its name
    ///
    /// With no CONTEXT, set-up (--run, --copy) goes in the order given, as root, and changes the disk.
    /// Warm-up (--serve, then --start, --warm, --warm-code) follows in its own order, as the image's user,
    /// and again for each new shape of machine. A CMD is for /bin/sh, or a JSON list of words.
    Build(Box<build::Request>),
    /// List the images
    Ls,
    /// Remove images, and those of their disks that no sandbox or snapshot needs
    Rm {
        /// What to remove
        #[arg(required = true, value_name = "IMAGE", value_parser = library::name)]
        names: Vec<String>,
    },
    /// Remove what builds have cached, and the disks that no image, sandbox or snapshot needs
    Prune,
    /// Build one of E2B's templates, for a gateway
    #[command(hide = true)]
    Template,
}

#[derive(Args, Default)]
pub struct Naming {
    /// What to call it. An image of that name is replaced [default: python-3.13 for python:3.13]
    #[arg(long, value_parser = library::name)]
    name: Option<String>,
}

/// What an image's sandboxes have unless they ask for something else.
#[derive(Args, Default)]
pub struct Settings {
    /// How many vCPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=32))]
    cpus: Option<u32>,
    /// How much RAM, such as 512M or 2G
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    memory: Option<u64>,
    /// How large a root disk, such as 20G
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    disk: Option<u64>,
    /// Set an environment variable (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::pair)]
    env: Vec<(String, String)>,
    /// The working directory, which is created if need be
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// Whom calls run as: a name or a uid, with an optional :GROUP
    #[arg(long)]
    user: Option<String>,
}

impl Settings {
    fn apply_to_machine(&self, image: &mut Description) {
        image.vcpus = self.cpus.or(image.vcpus);
        image.memory_mib = self.memory.or(image.memory_mib);
        image.disk_mib = self.disk.or(image.disk_mib);
    }

    fn apply(&self, image: &mut Description) {
        self.apply_to_machine(image);
        for (name, value) in &self.env {
            image.env.get_or_insert_default().insert(name.clone(), Some(value.clone()));
        }
        if let Some(workdir) = &self.workdir {
            let cwd = PathBuf::from(image.cwd.as_deref().unwrap_or("/")).join(workdir);
            image.cwd = Some(cwd.to_string_lossy().into());
        }
        image.user = self.user.clone().or(image.user.take());
    }
}

pub fn run(out: Output, command: Command) -> Result<()> {
    if matches!(monitor::named()?, Some(Endpoint::Gateway(_))) && !matches!(command, Command::Ls) {
        bail!("COPPICE_URL is set, but a gateway's images are changed only on its own host");
    }
    let library = &Library::of_home()?;
    let name = match command {
        Command::Pull { reference, plain_http, naming, settings } => {
            convert::pull(library, &reference, plain_http, &naming, &settings)?
        }
        Command::Import { path, reference, naming, settings } => {
            convert::import(library, &path, reference.as_deref(), &naming, &settings)?
        }
        Command::Build(request) => build::run(library, &request).map(|()| request.name)?,
        Command::Ls => return list(out, library),
        Command::Rm { names } => return remove::images(out, library, &names),
        Command::Template => return template::run(library),
        Command::Prune => return remove::unused(out, library),
    };
    out.result(&library.describe(&name), [&name])
}

/// Pulls the image, if it is given by a reference and is not here yet. Returns its name.
pub fn find_or_pull(wanted: &str) -> Result<String> {
    convert::find_or_pull(&Library::of_home()?, wanted)
}

/// A monitor that the user named has a folder of images of its own, for all we know.
fn list(out: Output, library: &Library) -> Result<()> {
    let images = match monitor::named()? {
        Some(_) => json!(monitor::connect()?.call(routes::LIST_IMAGES.at([]), &())?.images),
        None => library.names()?.iter().map(|name| library.describe(name)).collect(),
    };
    let row = |image: &Value| {
        let size = |field: &str, unit: u64| {
            image[field]
                .as_u64()
                .map_or("-".into(), |count| values::size(count.saturating_mul(unit)))
        };
        let text = |field: &str| image[field].as_str().map(|text| escape(text.as_bytes()));
        [
            text("name").unwrap_or_default(),
            image["vcpus"].as_u64().map_or("-".into(), |count| count.to_string()),
            size("memory_mib", 1 << 20),
            size("disk_mib", 1 << 20),
            size("bytes", 1),
            text("error")
                .map(|why| format!("unusable: {why}"))
                .or(text("source"))
                .unwrap_or("-".into()),
        ]
    };
    let mut rows = vec![["NAME", "CPUS", "MEMORY", "DISK", "SIZE", "SOURCE"].map(String::from)];
    rows.extend(images.as_array().into_iter().flatten().map(row));
    out.result(&json!({"images": images}), table(&rows))
}
