//! `tree`: the snapshots, and the sandboxes that stand on them.
//!
//! A snapshot's largest subtree goes straight on below it, and only the others are indented. So a
//! chain stays in one column, and no tree is indented by more than the logarithm of its size.

use std::collections::HashMap;

use anyhow::Result;
use coppice_api::{SandboxInfo as Sandbox, SnapshotInfo as Snapshot, routes};
use serde_json::json;

use crate::output::{Output, escape};
use crate::values::size;
use crate::{monitor, sandbox};

/// A snapshot's place in the tree, by position in the list.
#[derive(Default)]
struct Node<'a> {
    parent: Option<usize>,
    children: Vec<usize>,
    descendants: usize,
    sandboxes: Vec<&'a Sandbox>,
}

pub fn run(out: Output) -> Result<()> {
    let mut client = monitor::find_or_restart()?;
    let snapshots = client.as_mut().map(|client| client.call(routes::LIST_SNAPSHOTS.at([]), &()));
    let snapshots = snapshots.transpose()?.unwrap_or_default().snapshots;
    let sandboxes = sandbox::all(client.as_mut())?.sandboxes;
    let lines = draw(&snapshots, &sandboxes);
    out.result(&json!({"snapshots": snapshots, "sandboxes": sandboxes}), lines)
}

/// Draws snapshots that are listed oldest first.
fn draw(snapshots: &[Snapshot], sandboxes: &[Sandbox]) -> Vec<String> {
    let (nodes, loose) = link(snapshots, sandboxes);
    let mut lines = Vec::new();
    let roots = (0..nodes.len()).filter(|&index| nodes[index].parent.is_none());
    // Each is a node, its column, and whether it opens that column.
    let mut pending: Vec<_> = roots.rev().map(|root| (root, 0, false)).collect();
    while let Some((index, column, opens)) = pending.pop() {
        let snapshot = &snapshots[index];
        let node = &nodes[index];
        if node.parent.is_none() && !lines.is_empty() {
            lines.push(String::new());
        }
        let margin = "│ ".repeat(column);
        let lead = if opens { "│ ".repeat(column - 1) + "├─" } else { margin.clone() };
        let image = snapshot.image.as_ref().filter(|_| node.parent.is_none());
        lines.push(format!(
            "{lead}● {}{}  own {}, shared {}{}",
            title(snapshot.id, snapshot.name.as_deref()),
            image.map(|image| format!(" (image {})", escape(image.as_bytes()))).unwrap_or_default(),
            size(snapshot.own_bytes),
            size(snapshot.shared_bytes),
            if snapshot.durable { ", durable" } else { "" },
        ));

        let trunk =
            node.children.iter().copied().max_by_key(|&child| (nodes[child].descendants, child));
        for (position, sandbox) in node.sandboxes.iter().enumerate() {
            let last = trunk.is_none() && position + 1 == node.sandboxes.len();
            lines.push(format!("{margin}{}{}", if last { "└─" } else { "├─" }, describe(sandbox)));
        }
        pending.extend(trunk.map(|trunk| (trunk, column, false)));
        let branches = node.children.iter().filter(|&&child| Some(child) != trunk);
        pending.extend(branches.map(|&branch| (branch, column + 1, true)));
    }
    if !loose.is_empty() && !lines.is_empty() {
        lines.push(String::new());
    }
    lines.extend(loose.into_iter().map(describe));
    lines
}

/// Returns a node for each snapshot, children newest first, and the sandboxes that stand on none.
fn link<'a>(snapshots: &[Snapshot], sandboxes: &'a [Sandbox]) -> (Vec<Node<'a>>, Vec<&'a Sandbox>) {
    let mut positions = HashMap::new();
    let mut nodes = Vec::with_capacity(snapshots.len());
    for (index, snapshot) in snapshots.iter().enumerate() {
        let parent = snapshot.parent.as_ref().and_then(|id| positions.get(id)).copied();
        nodes.push(Node { parent, ..Node::default() });
        positions.insert(&snapshot.id, index);
    }
    for index in (0..nodes.len()).rev() {
        if let Some(parent) = nodes[index].parent {
            nodes[parent].descendants += nodes[index].descendants + 1;
            nodes[parent].children.push(index);
        }
    }
    let mut loose = Vec::new();
    for sandbox in sandboxes {
        match sandbox.snapshot.as_ref().and_then(|id| positions.get(id)) {
            Some(&index) => nodes[index].sandboxes.push(sandbox),
            None => loose.push(sandbox),
        }
    }
    (nodes, loose)
}

fn describe(sandbox: &Sandbox) -> String {
    format!("○ {}  {}", title(sandbox.id, sandbox.name.as_deref()), sandbox::status(sandbox))
}

fn title(id: impl std::fmt::Display, name: Option<&str>) -> String {
    name.map_or_else(|| id.to_string(), |name| format!("{id} {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(id: usize, parent: Option<usize>) -> Snapshot {
        let fields = json!({
            "id": format!("sn-{id:016}"), "parent": parent.map(|id| format!("sn-{id:016}")),
            "image": "default", "pages": 1, "blocks": 0, "own_bytes": 4096, "shared_bytes": 0,
            "durable": id == 1, "labels": {},
        });
        serde_json::from_value(fields).unwrap()
    }

    fn sandbox(name: &str, on: usize) -> Sandbox {
        let fields = json!({
            "id": format!("sb-{:016}", 1), "name": name, "state": "running",
            "snapshot": format!("sn-{on:016}"), "vcpus": 1, "memory_mib": 128, "network": "none",
            "leased": false, "labels": {},
        });
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn branches_are_indented_and_every_sandbox_is_shown() {
        let parents = [None, Some(0), Some(0), Some(1), Some(3), Some(2)];
        let snapshots: Vec<_> =
            parents.iter().enumerate().map(|(id, &p)| snapshot(id, p)).collect();
        let sandboxes = [sandbox("a", 1), sandbox("b", 5), sandbox("c", 99)];
        let expected = [
            "● sn-0 (image default)  own 4 KiB, shared 0 B",
            "├─● sn-2  own 4 KiB, shared 0 B",
            "│ ● sn-5  own 4 KiB, shared 0 B",
            "│ └─○ sb-1 b  running",
            "● sn-1  own 4 KiB, shared 0 B, durable",
            "├─○ sb-1 a  running",
            "● sn-3  own 4 KiB, shared 0 B",
            "● sn-4  own 4 KiB, shared 0 B",
            "",
            "○ sb-1 c  running",
        ];
        let shorten = |line: String| line.replace(&"0".repeat(15), "");
        assert!(draw(&snapshots, &sandboxes).into_iter().map(shorten).eq(expected));
    }

    #[test]
    fn a_deep_chain_with_a_leaf_at_every_step_stays_narrow() {
        let parent = |id: usize| id.checked_sub(1).map(|before| before & !1);
        let snapshots: Vec<_> = (0..200_000).map(|id| snapshot(id, parent(id))).collect();
        let lines = draw(&snapshots, &[]);
        assert_eq!(lines.len(), 200_000);
        assert!(lines.iter().all(|line| line.chars().count() < 70));
    }
}
