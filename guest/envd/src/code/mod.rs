//! The code interpreter. Each context is an interpreter of its own, which starts at its first cell.

mod driver;
mod events;
mod keeper;

use std::path::PathBuf;

use futures_util::stream;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::body::{self, Response};
use crate::environment::{self, Variables};
use crate::error::{Code, Error, Result, invalid};
use crate::filesystem::check_folder;
use crate::user::User;
use keeper::Cell;

/// Loads what most cells import, and leaves no name behind.
const WARM_UP: &str = "exec('''
import contextlib, io
with contextlib.suppress(ImportError):
    import pandas
with contextlib.suppress(ImportError):
    import matplotlib.pyplot as pyplot
    pyplot.plot([0, 1])
    pyplot.savefig(io.BytesIO())
    pyplot.close()
''', {})";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Language {
    Python,
    JavaScript,
    /// Each cell is a script of its own, which Python runs.
    Bash,
}

#[derive(Deserialize)]
pub struct Request {
    #[serde(default)]
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Variables>,
    cwd: Option<String>,
}

#[derive(Default)]
pub struct Contexts(Mutex<Vec<Context>>);

struct Context {
    id: String,
    language: Language,
    cwd: PathBuf,
    cells: mpsc::UnboundedSender<Cell>,
    keeper: AbortHandle,
}

impl Language {
    fn of(request: &Request) -> Result<Self> {
        match request.language.as_deref().unwrap_or("python").trim().to_lowercase().as_str() {
            "python" => Ok(Self::Python),
            "javascript" | "js" => Ok(Self::JavaScript),
            "bash" => Ok(Self::Bash),
            other => {
                Err(invalid(format_args!("cells are python, javascript or bash, not {other:?}")))
            }
        }
    }

    /// It is also the id of the language's default context.
    fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::JavaScript => "javascript",
            Self::Bash => "bash",
        }
    }
}

impl Contexts {
    /// Streams the cell's events as lines. Dropping the reply interrupts the cell.
    pub fn execute(&self, request: Request) -> Result<Response> {
        let mut events = self.submit(request, true)?;
        let line = |event: Value| Ok(format!("{event}\n").into());
        let lines =
            stream::poll_fn(move |context| events.poll_recv(context).map(|it| it.map(line)));
        Ok(body::streamed("application/x-ndjson", lines))
    }

    pub async fn warm(&self) -> Result<()> {
        let code = WARM_UP.into();
        let request = Request { code, context_id: None, language: None, env_vars: None, cwd: None };
        let mut events = self.submit(request, false)?;
        while let Some(event) = events.recv().await {
            if event["type"] == "error" {
                return Err(Code::Internal.because(&event["value"]));
            }
        }
        Ok(())
    }

    pub fn list(&self) -> Result<Value> {
        let mut contexts = self.0.lock();
        add_default(&mut contexts, Language::Python)?;
        add_default(&mut contexts, Language::JavaScript)?;
        // The defaults come first, whenever they were started.
        contexts.sort_by_key(|context| context.id != context.language.name());
        Ok(contexts.iter().map(Context::describe).collect())
    }

    pub fn create(&self, request: Request) -> Result<Value> {
        let cwd = User::named(None)?.working_folder(request.cwd.as_deref())?;
        check_folder(&cwd)?;
        let context = Context::new(None, Language::of(&request)?, cwd);
        let description = context.describe();
        self.0.lock().push(context);
        Ok(description)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let mut contexts = self.0.lock();
        let at = contexts.iter().position(|context| context.id == id).ok_or_else(|| missing(id))?;
        contexts.remove(at);
        Ok(())
    }

    pub fn restart(&self, id: &str) -> Result<()> {
        let mut contexts = self.0.lock();
        let context =
            contexts.iter_mut().find(|context| context.id == id).ok_or_else(|| missing(id))?;
        *context = Context::new(Some(id), context.language, context.cwd.clone());
        Ok(())
    }

    fn submit(&self, request: Request, counts: bool) -> Result<mpsc::Receiver<Value>> {
        let mut contexts = self.0.lock();
        let id = match &request.context_id {
            Some(id) => id,
            None => add_default(&mut contexts, Language::of(&request)?)?,
        };
        let context =
            contexts.iter().find(|context| context.id == id).ok_or_else(|| missing(id))?;
        let code = match context.language {
            Language::Bash => format!("%%bash\n{}", request.code),
            _ => request.code,
        };
        let mut env = environment::read()?;
        env.extend(request.env_vars.unwrap_or_default());
        driver::check_variables(&env)?;
        let (events, receiver) = mpsc::channel(4);
        let sent = context.cells.send(Cell { code, env, counts, events });
        sent.map(|()| receiver).map_err(|error| Code::Internal.because(error))
    }
}

/// Returns its id.
fn add_default(contexts: &mut Vec<Context>, language: Language) -> Result<&'static str> {
    let id = language.name();
    if !contexts.iter().any(|context| context.id == id) {
        contexts.push(Context::new(Some(id), language, User::named(None)?.working_folder(None)?));
    }
    Ok(id)
}

impl Context {
    fn new(id: Option<&str>, language: Language, cwd: PathBuf) -> Self {
        let (cells, receiver) = mpsc::unbounded_channel();
        let driver = if language == Language::JavaScript { "node" } else { "python" };
        let keeper = tokio::spawn(keeper::run(driver, cwd.clone(), receiver)).abort_handle();
        let id = id.map_or_else(|| format!("context-{}", keeper.id()), Into::into);
        Self { id, language, cwd, cells, keeper }
    }

    fn describe(&self) -> Value {
        json!({"id": self.id, "language": self.language.name(), "cwd": self.cwd.to_string_lossy()})
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

fn missing(id: &str) -> Error {
    Code::NotFound.because(format_args!("there is no context {id:?}"))
}
