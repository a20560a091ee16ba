//! The process tier: a program in a cgroup of its own, behind the runner's `confine`.

use std::time::Duration;

use coppice_api::{Halt, Tier};
use coppice_wasm_wire::DENIAL_MARK;

use super::policy::{Process, Tool};
use super::{RUNNER, ToolOutcome};
use crate::sandbox::{Call, Outcome};

impl Process {
    pub fn call(&self, tool: &Tool, input: Vec<u8>, timeout: Duration) -> Call {
        let mut argv = vec![RUNNER, "confine"];
        argv.extend(tool.read.iter().flat_map(|folder| ["--read", folder]));
        argv.extend(tool.write.iter().flat_map(|folder| ["--write", folder]));
        argv.extend(self.network.then_some("--network"));
        argv.extend(self.halt_on_denial.then_some("--halt"));
        argv.push("--");
        argv.extend(self.argv.iter().map(String::as_str));
        let mut call = Call::argv(argv).apart();
        call.stdin = Some(input);
        call.timeout = Some(timeout);
        call.env.insert("HOME".into(), "/tmp".into());
        call.env.extend(tool.env.clone());
        call.limits.memory_mib = Some(tool.memory_mib);
        call.limits.output_bytes = Some(tool.output_bytes);
        call.limits.cpus = self.cpus;
        // One more watches the tool.
        call.limits.processes = self.processes.map(|processes| processes + 1);
        call
    }

    /// Tells `denied` the kind and target of each denial: at most one of each kind.
    pub fn outcome(
        &self,
        tool: &Tool,
        mut outcome: Outcome,
        denied: impl Fn(&str, &str),
    ) -> ToolOutcome {
        let mut halted = None;
        for (kind, doing) in [("write", "write"), ("socket", "reach")] {
            if let Some(target) = take_denial(&mut outcome.stderr, kind) {
                denied(kind, &target);
                let why = format!("the tool tried to {doing} {target}, which is not granted");
                halted = self.halt_on_denial.then_some((Halt::Denied, why));
            }
        }
        let outcome = ToolOutcome::of(Tier::Process, tool, outcome);
        ToolOutcome { halted: halted.or(outcome.halted), ..outcome }
    }
}

/// Cuts a report out of the tool's stderr, and returns its target.
fn take_denial(stderr: &mut Vec<u8>, kind: &str) -> Option<String> {
    let head = format!("{DENIAL_MARK}{kind}\0");
    let start = stderr.windows(head.len()).position(|window| window == head.as_bytes())?;
    let rest = &stderr[start + head.len()..];
    let len = rest.iter().position(|&byte| byte == 0)?;
    let target = format!("{:.512}", String::from_utf8_lossy(&rest[..len]));
    stderr.drain(start..=start + head.len() + len);
    Some(target)
}
