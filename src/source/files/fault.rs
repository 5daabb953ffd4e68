//! Why a file cannot be read, and where.

use std::io;
use std::path::Path;

/// Why a file, or one document in it, cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub line: Option<usize>,
    pub message: String,
}

impl Fault {
    pub fn at(line: usize, message: impl Into<String>) -> Self {
        Self {
            line: Some(line),
            message: message.into(),
        }
    }

    pub fn in_file(&self, path: &Path) -> String {
        format!("{}: {}", place(path, self.line), self.message)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self {
            line: None,
            message: error.to_string(),
        }
    }
}

/// `path:line`, safe to print.
pub fn place(path: &Path, line: Option<usize>) -> String {
    let path = path.to_string_lossy();
    match line {
        Some(line) => format!("{}:{line}", path.escape_debug()),
        None => path.escape_debug().to_string(),
    }
}
