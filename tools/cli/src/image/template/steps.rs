//! From E2B's steps to a stage. They never become a Dockerfile's text, so no word of theirs is read as syntax.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coppice_api::SnapshotId;
use coppice_archive::tidy;
use serde::Deserialize;

use super::{ENVD, Inherited, Settings};
use crate::image::dockerfile::{
    Action, Bundle, Files, Install, LARGEST_ENVIRONMENT, LONGEST_LABEL, MAX_INSTRUCTIONS, Program,
    Run, Stage, Variables, expand_text,
};

const ROOT: &str = "root";
/// Every step has a copy of the settings. This bounds them all, at about what they take in memory.
const LARGEST_PLAN: usize = 256 << 20;
const VARIABLE_CHARGE: usize = 128;
/// With BusyBox's tool if there is no other.
const ADD_USER: &str = r#"id -u -- "$1" >/dev/null 2>&1 || if command -v useradd >/dev/null
then useradd --create-home --shell /bin/bash -- "$1"; else adduser -D -- "$1"; fi"#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    /// The name of its upload.
    files_hash: Option<String>,
    /// Neither it nor any later step is taken from the cache.
    force: Option<bool>,
}

pub struct Planner {
    pub stage: Stage,
    pub settings: Settings,
    /// The first of the stage's steps that must be carried out again.
    pub first_forced: Option<usize>,
    /// The home of the user in `settings`.
    home: String,
    /// The image's variables, with the template's over them.
    visible: Variables,
    /// The size of all the values that have been set.
    env_bytes: usize,
}

impl Planner {
    pub fn new(base: SnapshotId, first_key: String, inherited: Inherited, force: bool) -> Self {
        let Inherited { settings, home, image_env: mut visible } = inherited;
        visible.extend(settings.env.clone());
        let stage = Stage::on_snapshot(base, first_key);
        let first_forced = force.then_some(0);
        let mut planner = Self { stage, settings, first_forced, home, visible, env_bytes: 0 };
        // Like every command, it is followed by the end of all processes, and so of the base's.
        let prepare = planner.as_root(&[ENVD, "prepare"]);
        planner.stage.push("preparing the base".into(), prepare);
        planner
    }

    pub fn follow_all(&mut self, steps: &[Step]) -> Result<()> {
        ensure!(steps.len() <= MAX_INSTRUCTIONS, "it has over {MAX_INSTRUCTIONS} steps");
        let mut planned = 0;
        for (number, step) in (1..).zip(steps) {
            planned += self.settings.size();
            ensure!(planned <= LARGEST_PLAN, "it has too many variables for so many steps");
            let text = format!("{} {}", step.kind, step.args.join(" "));
            let label = format!("step {number}: {:.LONGEST_LABEL$}", text.trim());
            if step.force == Some(true) {
                self.first_forced.get_or_insert(self.stage.steps.len());
            }
            if let Some(action) = self.follow(step).with_context(|| label.clone())? {
                self.stage.push(label, action);
            }
        }
        Ok(())
    }

    /// Changes the template's settings, or returns what is to be done to its files.
    fn follow(&mut self, step: &Step) -> Result<Option<Action>> {
        let given = |index: usize| step.args.get(index).filter(|it| !it.is_empty()).cloned();
        let needed = |index, what| given(index).with_context(|| format!("it has no {what}"));
        let action = match step.kind.to_ascii_uppercase().as_str() {
            "RUN" => Action::Run(Run {
                program: Program::Argv(in_shell(&needed(0, "command")?)),
                env: self.settings.env.clone(),
                cwd: Some(self.settings.folder()),
                user: given(1).or(Some(self.settings.user.clone())),
                mounts: Vec::new(),
                is_offline: false,
            }),
            "COPY" => Action::Copy(vec![Install {
                files: upload(step.files_hash.as_deref(), needed(0, "source")?)?,
                destination: self.destination(&needed(1, "destination")?)?,
                owner: given(2).or(Some(self.settings.user.clone())),
                mode: given(3).as_deref().map(mode).transpose()?,
            }]),
            "WORKDIR" => {
                let destination = self.absolute(&needed(0, "folder")?)?;
                self.settings.cwd = Some(destination.clone());
                let owner = Some(self.settings.user.clone());
                Action::Copy(vec![Install { files: Files::None, destination, owner, mode: None }])
            }
            "USER" => return Ok(self.set_user(needed(0, "user")?)),
            "ENV" => return self.set_variables(&step.args).map(|()| None),
            _ => bail!("this kind of step is not supported"),
        };
        Ok(Some(action))
    }

    /// As at E2B, a name that is not there is added.
    fn set_user(&mut self, user: String) -> Option<Action> {
        if user == self.settings.user {
            return None;
        }
        let name = user.split(':').next().unwrap_or_default();
        let is_root = name == ROOT || name == "0";
        self.home = if is_root { "/root".into() } else { format!("/home/{name}") };
        let may_be_new = !is_root && name.parse::<u32>().is_err();
        let add = may_be_new.then(|| self.as_root(&["/bin/sh", "-c", ADD_USER, "sh", name]));
        self.settings.user = user;
        add
    }

    fn set_variables(&mut self, pairs: &[String]) -> Result<()> {
        let (pairs, []) = pairs.as_chunks() else { bail!("a variable has no value") };
        for [name, value] in pairs {
            let is_name = !name.is_empty() && !name.contains(['=', '\0']);
            ensure!(is_name, "{name:?} cannot name a variable");
            ensure!(!value.contains('\0'), "the value of {name:?} has a NUL in it");
            let value = expand_text(value, &self.visible)?;
            self.env_bytes += name.len() + value.len();
            ensure!(self.env_bytes <= LARGEST_ENVIRONMENT, "the variables come to over 256 KiB");
            self.visible.insert(name.clone(), value.clone());
            self.settings.env.insert(name.clone(), value);
        }
        Ok(())
    }

    fn as_root(&self, argv: &[&str]) -> Action {
        Action::Run(Run {
            program: Program::Argv(argv.iter().map(|&word| word.into()).collect()),
            env: Variables::new(),
            cwd: None,
            user: Some("0".into()),
            mounts: Vec::new(),
            is_offline: false,
        })
    }

    /// With a slash at its end if it is to be a folder.
    fn destination(&self, typed: &str) -> Result<String> {
        let is_folder = typed == "." || typed.ends_with("/.") || typed.ends_with('/');
        Ok(self.absolute(typed)? + if is_folder { "/" } else { "" })
    }

    fn absolute(&self, typed: &str) -> Result<String> {
        let start = Path::new(self.settings.cwd.as_ref().unwrap_or(&self.home));
        let path = tidy(&start.join(expand_text(typed, &self.visible)?));
        ensure!(path.as_os_str().len() < libc::PATH_MAX as usize, "the path is too long");
        Ok(format!("/{}", path.display()))
    }
}

impl Settings {
    fn size(&self) -> usize {
        let variables =
            self.env.iter().map(|(name, value)| name.len() + value.len() + VARIABLE_CHARGE);
        variables.sum::<usize>() + self.user.len() + self.folder().len()
    }

    /// Where commands start.
    pub fn folder(&self) -> String {
        self.cwd.as_deref().unwrap_or("~").into()
    }
}

/// Not a login shell, whose profile would undo a `PATH` that was set.
pub fn in_shell(command: &str) -> Vec<String> {
    ["/bin/bash", "-c", command].map(String::from).into()
}

/// The client's hash stands for the files in the step's key. A false one misleads only its own tenant's cache.
fn upload(hash: Option<&str>, pattern: String) -> Result<Files> {
    let is_hash = |hash: &&str| !hash.is_empty() && hash.bytes().all(|it| it.is_ascii_hexdigit());
    let hash = hash.filter(is_hash).context("its filesHash is not a hash")?;
    ensure!(
        !pattern.contains("**") && !pattern.contains('{'),
        "`**` and braces are not supported in a source: copy the folder"
    );
    let file = File::open(hash);
    let file =
        file.context("its files were not uploaded, or newer uploads have taken their room")?;
    Ok(Files::Upload { archive: Bundle { file, digest: hash.into() }, pattern })
}

fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.with_context(|| format!("a mode is octal, such as 755, not {text:?}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn plan(steps: Value) -> Result<Planner> {
        let inherited = Inherited {
            settings: Settings { user: "user".into(), ..Settings::default() },
            home: "/home/user".into(),
            image_env: [("PATH".into(), "/bin".into())].into(),
        };
        let mut planner = Planner::new(SnapshotId::from_bits(1), "base".into(), inherited, false);
        planner.follow_all(&serde_json::from_value::<Vec<Step>>(steps)?)?;
        Ok(planner)
    }

    #[test]
    fn settings_follow_the_steps_and_a_forced_step_ends_the_cache() {
        let planner = plan(json!([
            {"type": "WORKDIR", "args": ["app"]},
            {"type": "ENV", "args": ["PATH", "/x:$PATH", "B", "'a'\nRUN $(b)"], "force": true},
            {"type": "USER", "args": ["root"]},
            {"type": "RUN", "args": ["true"]},
        ]));
        let Planner { stage, settings, first_forced, .. } = planner.unwrap();
        assert_eq!((&*settings.user, &*settings.folder()), ("root", "/home/user/app"));
        assert_eq!(json!(settings.env), json!({"PATH": "/x:/bin", "B": "'a'\nRUN $(b)"}));
        assert_eq!(stage.steps[first_forced.unwrap()].label, "step 4: RUN true");
    }

    #[test]
    fn many_small_variables_cannot_make_a_plan_of_gigabytes() {
        let pairs: Vec<_> =
            (0..40_000).flat_map(|name| [name.to_string(), String::new()]).collect();
        let mut steps = vec![json!({"type": "USER", "args": ["user"]}); 800];
        steps[0] = json!({"type": "ENV", "args": pairs});
        assert!(plan(steps.into()).err().unwrap().to_string().contains("too many variables"));
    }

    #[test]
    fn a_bad_step_is_refused_with_its_number_and_cause() {
        let doubling: Vec<_> = ["A", "a"].into_iter().chain(["A", "$A$A"].repeat(40)).collect();
        for (step, cause) in [
            (json!({"type": "ONBUILD"}), "not supported"),
            (json!({"type": "RUN"}), "no command"),
            (json!({"type": "ENV", "args": ["A"]}), "no value"),
            (json!({"type": "ENV", "args": ["A=B", "c"]}), "cannot name"),
            (json!({"type": "ENV", "args": doubling}), "256 KiB"),
            (json!({"type": "COPY", "args": ["a", "b"], "filesHash": "../Cargo.toml"}), "a hash"),
            (json!({"type": "COPY", "args": ["**/a", "b"], "filesHash": "ab"}), "`**`"),
            (json!({"type": "COPY", "args": ["a", "b"], "filesHash": "ab"}), "not uploaded"),
        ] {
            let error = format!("{:#}", plan(json!([step])).err().unwrap());
            assert!(error.starts_with("step 1: ") && error.contains(cause), "{error}");
        }
    }
}
