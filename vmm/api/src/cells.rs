//! Cells: code for an interpreter that keeps its state.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::calls::Outcome;

/// Which of a sandbox's interpreters. Each is the image's own program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// `python3`
    #[default]
    Python,
    /// `node`
    Node,
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "python" => Ok(Self::Python),
            "node" | "javascript" => Ok(Self::Node),
            _ => {
                Err(format!("unknown language {name:?}, expected `python`, `node` or `javascript`"))
            }
        }
    }
}

impl std::fmt::Display for Language {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A cell to run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CodeRequest {
    /// By default python. The last two are the same.
    #[schemars(with = "Option<String>", extend("enum" = ["python", "node", "javascript", null]))]
    pub language: Option<Language>,
    /// Its source.
    pub code: String,
    /// When to interrupt it.
    pub timeout_ms: Option<u64>,
    /// Roll the sandbox back on an error or a timeout.
    pub atomic: Option<bool>,
    /// By default true. With false, `pages` is 0, and the reply need not wait for the rollback.
    pub count_pages: Option<bool>,
}

/// How a cell ended. Its exit_code is 1 if it raised an error, and the interpreter's own if that died.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CodeOutcome {
    /// As for any call.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// What only a cell has.
    #[serde(flatten)]
    pub result: CellResult,
}

/// What a cell came to, besides its outcome as a call.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CellResult {
    /// Its last expression, as the language shows it.
    pub value: Option<String>,
    /// What it raised, or `InterpreterDied`.
    pub error: Option<CellError>,
    /// Its matplotlib figures and the other images that it displayed, as PNG in base64.
    pub figures: Vec<String>,
    /// All that it displayed, in order, and its value too if that is more than text.
    pub displays: Vec<Display>,
}

/// Something that a cell has displayed, in each form that it has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// It is the cell's value.
    pub main: bool,
    /// As plain text.
    pub text: Option<String>,
    /// As HTML. It is the guest's, so show it only where it can do no harm.
    pub html: Option<String>,
    /// As Markdown.
    pub markdown: Option<String>,
    /// As LaTeX.
    pub latex: Option<String>,
    /// As SVG.
    pub svg: Option<String>,
    /// As PNG, in base64.
    pub png: Option<String>,
    /// As JPEG, in base64.
    pub jpeg: Option<String>,
    /// As PDF, in base64.
    pub pdf: Option<String>,
    /// As the text of a JSON value.
    pub json: Option<String>,
}

/// Why a cell failed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CellError {
    /// The exception's type.
    pub name: String,
    /// Its message.
    pub message: String,
    /// As the language prints it.
    pub traceback: String,
}
