//! Debian's OCI registry, on loopback.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::support::*;

/// Killed on drop.
pub struct Registry {
    /// Its address and port.
    pub host: String,
    process: Child,
    folder: TempDir,
}

impl Registry {
    pub fn start() -> Self {
        Self::launch(TempDir::with_prefix("coppice-").unwrap(), json!({}))
    }

    /// One that speaks TLS, and the file of its self-signed certificate.
    pub fn with_tls() -> (Self, PathBuf) {
        let folder = TempDir::with_prefix("coppice-").unwrap();
        let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key \
            -out certificate -subj /CN=registry -addext subjectAltName=IP:127.0.0.1 \
            -addext basicConstraints=critical,CA:FALSE";
        let made = Command::new("openssl").args(words.split(' ')).current_dir(&folder).output();
        Ran::from(made.unwrap()).ends(0, "");
        let certificate = folder.path().join("certificate");
        (Self::launch(folder, json!({"certificate": "certificate", "key": "key"})), certificate)
    }

    fn launch(folder: TempDir, tls: Value) -> Self {
        let found =
            Ran::from(Command::new(checkout().join("tools/lib/registry")).output().unwrap());
        let config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder.path().join("data")}},
            "http": {"addr": "127.0.0.1:0", "tls": tls},
        });
        fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(found.ends(0, "").stdout.trim());
        command.args(["serve", "config.yml"]).current_dir(&folder).stdin(Stdio::null());
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut registry = Self { host: String::new(), process, folder };
        registry.host = eventually(|| {
            let log = registry.log();
            let rest = log.split_once("listening on ").ok_or(&log)?.1;
            Ok(rest.split_once(['"', ',']).ok_or(&log)?.0.into())
        });
        registry
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
