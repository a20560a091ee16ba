//! Init's `files` commands. A call's arguments are text, and a file's name is any bytes.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::INIT;

/// Stands in for `files` when the words after it are percent-encoded. It needs version 3.
pub const ESCAPED_FILES: &str = "files-escaped";

/// The `argv` of the `files` command with these words.
pub fn files_command(words: &[&[u8]]) -> Vec<String> {
    let plain: Result<Vec<_>, _> =
        words.iter().map(|word| String::from_utf8(word.to_vec())).collect();
    let escape = |word: &&[u8]| percent_encode(word, NON_ALPHANUMERIC).to_string();
    let (command, words) = match plain {
        Ok(plain) => ("files", plain),
        Err(_) => (ESCAPED_FILES, words.iter().map(escape).collect()),
    };
    [INIT.into(), command.into()].into_iter().chain(words).collect()
}

/// The bytes of a word that follows [`ESCAPED_FILES`].
pub fn unescape(word: &str) -> Vec<u8> {
    percent_decode_str(word).collect()
}
