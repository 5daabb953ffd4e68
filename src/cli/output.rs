//! What the commands' output has in common: `-o`, colour and tables.

use std::io::{self, BufWriter, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use tabwriter::TabWriter;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();

#[derive(Debug, Clone, Copy, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Output {
    /// The form of the output
    #[arg(short = 'o', long = "output", value_enum, default_value_t)]
    pub format: Format,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Output {
    /// Prints `value` as JSON, or else what `text` writes.
    pub fn print(
        self,
        value: &impl Serialize,
        text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut printed = Vec::new();
        let written = match self.format {
            Format::Text => {
                text(&mut printed)?;
                stdout().write_all(&printed)
            }
            Format::Json => {
                let mut out = BufWriter::new(io::stdout().lock());
                serde_json::to_writer_pretty(&mut out, value)
                    .map_err(io::Error::from)
                    .and_then(|()| writeln!(out))
                    .and_then(|()| out.flush())
            }
        };
        unless_closed(written)
    }
}

/// Standard output, which drops colours unless it is a terminal.
pub fn stdout() -> anstream::Stdout {
    anstream::stdout()
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Aligns columns. Only the last may hold colours, whose codes would count as width.
pub fn table<const N: usize>(
    out: &mut dyn Write,
    headers: &[&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = TabWriter::new(out).padding(2);
    writeln!(table, "{}", headers.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.join("\t").trim_end())?;
    }
    table.flush()
}

/// An error and its causes, with no line break or other control character.
pub fn one_line(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    let pieces = text.split(char::is_control).map(str::trim);
    let pieces: Vec<&str> = pieces.filter(|piece| !piece.is_empty()).collect();
    pieces.join(" ")
}

/// Writes a line to standard error.
pub fn tell(line: std::fmt::Arguments) {
    // There is nowhere left to report that this failed.
    _ = writeln!(anstream::stderr(), "{line}");
}

pub fn report_fatal(error: &anyhow::Error) {
    tell(format_args!("{BAD}error:{BAD:#} {}", one_line(error)));
}

/// Such as `1 error` or `2 errors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first of `total` items, with commas between them and a count of the rest.
pub fn abridged(first: impl IntoIterator<Item = impl ToString>, total: usize) -> String {
    const SHOWN: usize = 3;
    let shown = first.into_iter().take(SHOWN).map(|item| item.to_string());
    let shown: Vec<_> = shown.collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
