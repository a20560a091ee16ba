//! From a Dockerfile's instructions to a stage. Only the stages that the target needs are looked at.

mod files;
mod flags;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use coppice_archive::tidy;
use parse_dockerfile::{Command, FromInstruction, Instruction, JsonOrStringArray, RunInstruction};

use super::Dockerfile;
use super::context::{Context, read_text};
use super::lines::{self, Line, MARK};
use super::stage::{Action, Program, Run, Stage};
use super::words::{Variables, expand, split};
use flags::Flags;

/// What a call has if its image says nothing.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A `RUN` gets these build arguments with no `ARG`, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];
const PLATFORM: &str = "linux/amd64";
pub const MAX_INSTRUCTIONS: usize = 900;
/// Of variables, outside `RUN`. With the next, it bounds the memory of a plan.
const MAX_USES: usize = 2048;
/// As much as a call takes.
pub const LARGEST_ENVIRONMENT: usize = 256 << 10;
pub const LONGEST_LABEL: usize = 100;

/// Gives the stage that is an image and no more.
pub type FindBase<'a> = &'a dyn Fn(&str) -> Result<Stage>;

/// `workdir` is made at the end. Bundles go in `scratch`.
pub fn plan(
    options: &Dockerfile,
    workdir: Option<&str>,
    scratch: &Path,
    find_base: FindBase,
) -> Result<Stage> {
    let folder = options.context.as_deref().unwrap_or(".".as_ref());
    let path = options.file.clone().unwrap_or_else(|| folder.join("Dockerfile"));
    let context = Context::new(folder, &path, scratch)?;
    let plan = || {
        let lines = lines::read(&read_text(&path)?)?;
        ensure!(lines.len() <= MAX_INSTRUCTIONS, "it has over {MAX_INSTRUCTIONS} instructions");
        let text = with_original_numbers(&lines);
        let instructions = parse_dockerfile::parse(&text)?.instructions;
        ensure!(instructions.len() == lines.len(), "a line has a carriage return in it");
        let all: Vec<_> = lines.iter().zip(&instructions).collect();
        let expanded = all.iter().map(|(line, instruction)| match instruction {
            Instruction::Run(run) => run
                .options
                .iter()
                .flat_map(|flag| &flag.value)
                .map(|it| it.value.matches('$').count())
                .sum(),
            _ => line.text.matches('$').count(),
        });
        ensure!(expanded.sum::<usize>() <= MAX_USES, "it uses variables over {MAX_USES} times");
        let mut planner = Planner::new(&all, options, &context, find_base)?;
        let last = planner.stages.len() - 1;
        let find = |name| {
            planner.find(name, last + 1).with_context(|| format!("it has no stage {name:?}"))
        };
        let target = options.target.as_deref().map_or(Ok(last), find)?;
        let mut stage = Rc::unwrap_or_clone(planner.stage(target)?);
        if let Some(folder) = workdir {
            let folder = absolute(&stage, folder);
            stage.push("--workdir".into(), planner.make_folders(&[folder], None));
        }
        anyhow::Ok(stage)
    };
    plan().with_context(|| format!("in {}", path.display()))
}

/// So that the parser's errors name the lines of the file.
fn with_original_numbers(lines: &[Line]) -> String {
    let mut text = String::new();
    let mut number = 1;
    for line in lines {
        text += &"\n".repeat(line.number - number);
        text += &line.text;
        number = line.number;
    }
    text + "\n"
}

type Parsed<'a, 'text> = (&'a Line, &'a Instruction<'text>);

struct Planner<'a, 'text> {
    /// Each starts with its `FROM`.
    stages: Vec<&'a [Parsed<'a, 'text>]>,
    planned: HashMap<usize, Rc<Stage>>,
    /// By `--build-arg`.
    given: Variables,
    /// The `ARG`s before the first stage.
    global: Variables,
    context: &'a Context,
    find_base: FindBase<'a>,
}

/// A stage that is being planned.
struct Scope {
    index: usize,
    stage: Stage,
    has_own_cmd: bool,
}

impl Scope {
    fn variables(&self) -> Variables {
        let mut variables = Variables::from([("PATH".into(), PATH.into())]);
        variables.extend(self.stage.arguments.clone());
        let env = self.stage.image.env.iter().flatten();
        variables.extend(env.filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        variables
    }

    fn expand(&self, word: &str) -> Result<String> {
        expand(word, &self.variables())
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.value.iter().map(|word| word.value.to_string()).collect(),
            Command::Shell(command) => self.in_shell(command.value),
            _ => Vec::new(),
        }
    }

    fn in_shell(&self, command: &str) -> Vec<String> {
        let shell = self.stage.image.shell.clone();
        [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![command.into()]]
            .concat()
    }
}

impl<'a, 'text> Planner<'a, 'text> {
    fn new(
        all: &'a [Parsed<'a, 'text>],
        options: &Dockerfile,
        context: &'a Context,
        find_base: FindBase<'a>,
    ) -> Result<Self> {
        let is_from = |(_, instruction): &Parsed| matches!(instruction, Instruction::From(_));
        let (head, rest) = all.split_at(all.iter().position(is_from).unwrap_or_default());
        let platform =
            [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
        let of_side = |side| platform.map(|(name, value)| (format!("{side}{name}"), value.into()));
        let mut planner = Self {
            stages: rest.chunk_by(|_, next| !is_from(next)).collect(),
            planned: HashMap::new(),
            given: options.arguments.iter().cloned().collect(),
            global: ["BUILD", "TARGET"].into_iter().flat_map(of_side).collect(),
            context,
            find_base,
        };
        for (line, instruction) in head {
            if let Instruction::Arg(it) = instruction {
                let declared = planner.declare(&it.arguments.value, &planner.global);
                planner.global.extend(declared.with_context(|| label(line))?);
                check_size(&planner.global).with_context(|| label(line))?;
            }
        }
        Ok(planner)
    }

    /// The one with this name, of the first `count`.
    fn find(&self, name: &str, count: usize) -> Option<usize> {
        self.stages[..count].iter().position(|stage| match stage[0].1 {
            Instruction::From(FromInstruction { as_: Some((_, own)), .. }) => {
                own.value.eq_ignore_ascii_case(name)
            }
            _ => false,
        })
    }

    /// An earlier stage than that of `index`, or else an image.
    fn origin(&mut self, name: &str, index: usize) -> Result<Rc<Stage>> {
        let by_number = name.parse().ok().filter(|&number| number < index);
        match self.find(name, index).or(by_number) {
            Some(earlier) => self.stage(earlier),
            None => (self.find_base)(name).map(Rc::new),
        }
    }

    fn stage(&mut self, index: usize) -> Result<Rc<Stage>> {
        if let Some(stage) = self.planned.get(&index) {
            return Ok(stage.clone());
        }
        let [(line, Instruction::From(from)), rest @ ..] = self.stages[index] else {
            bail!("a stage does not start with FROM")
        };
        let stage = self.start(from, index).with_context(|| label(line))?;
        let mut scope = Scope { index, stage, has_own_cmd: false };
        for (line, instruction) in rest {
            if let Some(action) =
                self.follow(line, instruction, &mut scope).with_context(|| label(line))?
            {
                scope.stage.push(label(line), action);
            }
            check_size(&scope.variables()).with_context(|| label(line))?;
        }
        Ok(self.planned.entry(index).or_insert(Rc::new(scope.stage)).clone())
    }

    fn start(&mut self, from: &FromInstruction, index: usize) -> Result<Stage> {
        let mut flags = Flags::new(&from.options, &self.global)?;
        let platform = flags.take("platform").unwrap_or_else(|| PLATFORM.into());
        let is_ours = platform.starts_with(PLATFORM) || platform == "linux/x86_64";
        ensure!(is_ours, "the platform {platform:?} is not supported");
        flags.finish()?;
        let name = expand(&from.image.value, &self.global)?;
        ensure!(!name.is_empty(), "it names no image");
        self.origin(&name, index).map(Rc::unwrap_or_clone)
    }

    /// Changes the image's settings, or returns what is to be done to its files.
    fn follow(
        &mut self,
        line: &Line,
        instruction: &Instruction,
        scope: &mut Scope,
    ) -> Result<Option<Action>> {
        match instruction {
            Instruction::Run(run) => return self.run(line, run, scope).map(Some),
            Instruction::Copy(it) => return self.copy(line, it, scope).map(Some),
            Instruction::Add(it) => return self.add(line, it, scope).map(Some),
            Instruction::Workdir(it) => {
                let folder = absolute(&scope.stage, &scope.expand(&it.arguments.value)?);
                let folder = scope.stage.image.cwd.insert(folder).clone();
                return Ok(Some(self.make_folders(&[folder], scope.stage.image.user.clone())));
            }
            Instruction::Volume(it) => {
                let words = match &it.arguments {
                    JsonOrStringArray::Json(words) => &words.value,
                    JsonOrStringArray::String(words) => words,
                };
                let folder = |word: &str| Ok(absolute(&scope.stage, &scope.expand(word)?));
                let folders: Vec<_> =
                    words.iter().map(|word| folder(&word.value)).collect::<Result<_>>()?;
                return Ok(Some(self.make_folders(&folders, None)));
            }
            Instruction::Arg(it) => {
                let declared = self.declare(&it.arguments.value, &scope.variables())?;
                scope.stage.arguments.extend(declared);
            }
            Instruction::Env(it) => {
                let pairs = assignments(&it.arguments.value, &scope.variables())?;
                let env = scope.stage.image.env.get_or_insert_default();
                env.extend(pairs.into_iter().map(|(name, value)| (name, Some(value))));
            }
            Instruction::User(it) => {
                scope.stage.image.user = Some(scope.expand(&it.arguments.value)?)
            }
            Instruction::Shell(it) => {
                scope.stage.image.shell =
                    Some(it.arguments.iter().map(|word| word.value.to_string()).collect());
            }
            Instruction::Cmd(it) => {
                scope.stage.image.cmd = Some(scope.argv(&it.arguments));
                scope.has_own_cmd = true;
            }
            Instruction::Entrypoint(it) => {
                // `[""]` is a way to say that there is none.
                scope.stage.image.entrypoint =
                    Some(scope.argv(&it.arguments)).filter(|it| *it != [""]);
                scope.stage.image.cmd.take_if(|_| !scope.has_own_cmd);
            }
            // These are about a container, and change nothing that a call sees.
            Instruction::Expose(_)
            | Instruction::Healthcheck(_)
            | Instruction::Label(_)
            | Instruction::Maintainer(_)
            | Instruction::Stopsignal(_) => {}
            _ => bail!("this instruction is not supported"),
        }
        Ok(None)
    }

    /// The `ARG`s of one line that have a value.
    fn declare(&self, text: &str, variables: &Variables) -> Result<Variables> {
        let mut declared = Variables::new();
        for (_, word) in split(text) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let value = match (self.given.get(name), default) {
                (None, Some(default)) => Some(expand(default, variables)?),
                (given, _) => given.or(self.global.get(name)).cloned(),
            };
            declared.extend(value.map(|value| (name.into(), value)));
        }
        Ok(declared)
    }

    fn run(&mut self, line: &Line, run: &RunInstruction, scope: &Scope) -> Result<Action> {
        let mut flags = Flags::new(&run.options, &scope.variables())?;
        let mounts = std::iter::from_fn(|| flags.take("mount")).collect::<Vec<_>>();
        let mounts = mounts.iter().map(|mount| self.mount(mount, scope)).collect::<Result<_>>()?;
        let is_offline = match flags.take("network").as_deref() {
            None | Some("default") => false,
            Some("none") => true,
            Some(other) => bail!("--network={other} is not supported"),
        };
        flags.finish()?;
        let program = match (&run.arguments, &line.documents[..]) {
            (Command::Shell(text), [only])
                if text.value.starts_with(MARK) && split(text.value).len() == 1 =>
            {
                match only.body.starts_with("#!") {
                    true => Program::Script(only.body.clone()),
                    false => Program::Argv(scope.in_shell(&only.body)),
                }
            }
            (Command::Shell(text), documents) => {
                let mut command = text.value.replace(MARK, "<<");
                command.extend(documents.iter().map(|it| format!("\n{}{}", it.body, it.name)));
                Program::Argv(scope.in_shell(&command))
            }
            (command, _) => Program::Argv(scope.argv(command)),
        };
        let mut env = self.given.clone();
        env.retain(|name, _| PROXIES.contains(&&*name.to_ascii_lowercase()));
        env.extend(scope.variables());
        let image = &scope.stage.image;
        let cwd = image.cwd.clone();
        let user = image.user.clone();
        Ok(Action::Run(Run { program, env, cwd, user, mounts, is_offline }))
    }
}

fn check_size(variables: &Variables) -> Result<()> {
    let bytes: usize = variables.iter().map(|(name, value)| name.len() + value.len()).sum();
    ensure!(bytes <= LARGEST_ENVIRONMENT, "the variables come to over 256 KiB");
    Ok(())
}

/// What follows `ENV`: pairs, or in its old form one name and the rest of the line.
fn assignments(text: &str, variables: &Variables) -> Result<Vec<(String, String)>> {
    let pairs = match &split(text)[..] {
        [(_, name), (start, _), ..] if !name.contains('=') => vec![Some((*name, &text[*start..]))],
        words => words.iter().map(|(_, word)| word.split_once('=')).collect(),
    };
    let expand_pair = |pair: Option<(&str, &str)>| {
        let (name, value) = pair.ok_or_else(|| anyhow!("expected NAME=VALUE"))?;
        Ok((expand(name, variables)?, expand(value, variables)?))
    };
    pairs.into_iter().map(expand_pair).collect()
}

/// From the stage's working folder, and with no `.` or `..`.
fn absolute(stage: &Stage, path: &str) -> String {
    let start = Path::new(stage.image.cwd.as_deref().unwrap_or("/"));
    format!("/{}", tidy(&start.join(path)).display())
}

fn label(line: &Line) -> String {
    let text = line.text.replace(MARK, "<<");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("line {}: {words:.LONGEST_LABEL$}", line.number)
}
