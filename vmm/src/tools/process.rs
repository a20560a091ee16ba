//! The process tier: a program in a cgroup of its own, behind the runner's `confine`.

use std::time::Duration;

use super::{RUNNER, Tool};
use crate::Call;

pub struct Process {
    pub argv: Vec<String>,
    pub network: bool,
    pub cpus: Option<f64>,
    pub processes: Option<u32>,
}

impl Process {
    pub fn call(&self, tool: &Tool, input: Vec<u8>, timeout: Duration) -> Call {
        let mut argv = vec![RUNNER, "confine"];
        argv.extend(tool.read.iter().flat_map(|folder| ["--read", folder]));
        argv.extend(tool.write.iter().flat_map(|folder| ["--write", folder]));
        argv.extend(self.network.then_some("--network"));
        argv.push("--");
        argv.extend(self.argv.iter().map(String::as_str));
        let mut call = Call::argv(argv).apart();
        (call.stdin, call.timeout) = (Some(input), Some(timeout));
        call.env.insert("HOME".into(), "/tmp".into());
        call.env.extend(tool.env.clone());
        call.limits.memory_mib = Some(tool.memory_mib);
        call.limits.output_bytes = Some(tool.output_bytes);
        (call.limits.cpus, call.limits.processes) = (self.cpus, self.processes);
        call
    }
}
