//! What a model is told before its first call.

use std::path::Path;

use coppice_api::{CreateRequest, Network};

use crate::session::Start;

const PURPOSE: &str = "These tools work in a sandbox: a Linux virtual machine of your own, apart \
    from the user's computer. Any change to it can be undone in an instant, running programs \
    included. Take a `checkpoint` before a risky step, and `rollback` if it goes wrong; or give \
    `atomic` to one command. To compare approaches, `fork` it, try one in each copy, `adopt` the \
    best, and see with `diff` what it changed. What a sandbox has sent over the network is never \
    undone. A pipe hides a failure, since `pytest | tail` has tail's exit code. You need none: long \
    output is cut for you, and all of it is saved.";

/// `rootfs/packages` has the whole list.
const DEFAULT_IMAGE: &str = "It has Python 3 with pip, venv, pytest, numpy, pandas and matplotlib, \
    Node with npm, gcc, g++, make, git, ripgrep, jq, patch, curl and ssh.";

const UNKNOWN_SYSTEM: &str =
    "`cat /etc/os-release; id; pwd` tells its system, your user and your folder.";

const HANDLE: &str = "Begin with `new_workspace`, and give its handle as `workspace` to every other \
    tool: then your work is yours alone, and lasts a day.";

const SHARED_WORKSPACE: &str = "Calls with no handle share one sandbox with this server's other \
    conversations, which is deleted when the server ends.";

pub fn for_model(start: &Start, folder: Option<&Path>) -> String {
    let (sandbox, workspaces) = match start {
        Start::Create(request) => (describe(request), format!("{HANDLE} {SHARED_WORKSPACE}")),
        Start::Stateless(request) => (describe(request), HANDLE.into()),
        Start::Existing(_) => (
            format!("The sandbox is the user's, and keeps what you leave in it. {UNKNOWN_SYSTEM}"),
            "`tree` tells its network. Give no `workspace`.".into(),
        ),
    };
    let files = match folder {
        Some(folder) => format!(
            "The user's files are in {folder:?} on their computer, and not yet in the sandbox. \
             Fetch them with `copy_in`, and hand your work back with `copy_out`."
        ),
        None => "You cannot reach the user's own files, so give your work in your answer.".into(),
    };
    [PURPOSE, &sandbox, &files, &workspaces].join("\n\n")
}

fn describe(request: &CreateRequest) -> String {
    let network = reach(request.network.as_ref());
    let system = match (request.image.as_deref(), &request.snapshot) {
        (None | Some("default"), None) => {
            let folder = request.cwd.as_deref().unwrap_or("/root");
            format!("It is Debian, you are root, and commands start in {folder}. {DEFAULT_IMAGE}")
        }
        (Some(image), _) => format!("It is made from the image {image:?}: {UNKNOWN_SYSTEM}"),
        (None, Some(_)) => format!("It is made from a snapshot of the user's: {UNKNOWN_SYSTEM}"),
    };
    format!("The sandbox has {network}. {system}")
}

/// A sandbox's network, in words.
pub fn reach(network: Option<&Network>) -> String {
    match network {
        Some(Network::List(rules)) => {
            format!("a network that reaches only {}", serde_json::json!(rules))
        }
        Some(Network::Word(word)) if word == "open" => "an open network".into(),
        _ => "no network".into(),
    }
}
