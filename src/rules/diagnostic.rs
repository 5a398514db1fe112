//! Errors and warnings about a sync config, and their rendering in a compiler's style.
//!
//! Invariant: a span counts bytes of the text that was compiled.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

use crate::yaml::line_and_column;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    /// What to do about it.
    pub hint: Option<String>,
    /// `0..0` for a finding about the whole file.
    pub span: Range<usize>,
    /// Where the span starts, from 1.
    pub line: usize,
    pub column: usize,
}

impl Diagnostic {
    pub fn new(severity: Severity, source: &str, span: Range<usize>, message: String, hint: Option<String>) -> Self {
        let start = source.floor_char_boundary(span.start);
        let span = start..source.ceil_char_boundary(span.end).max(start);
        let (line, column) = line_and_column(source, start);
        Diagnostic { severity, message, hint, span, line, column }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The message, the place, the source line with the span underlined, and the hint.
    pub fn render(&self, path: &str, source: &str) -> String {
        let level = if self.is_error() { Level::ERROR } else { Level::WARNING };
        let mut group = Group::with_title(level.primary_title(&self.message));
        if let Some((before, after)) = source.split_at_checked(self.span.start).filter(|_| self.span != (0..0)) {
            let lead = before.rsplit('\n').next().unwrap_or(before).trim_start_matches('\u{feff}').len();
            let rest = after.lines().next().unwrap_or_default().len();
            let line = &source[before.len() - lead..before.len() + rest];
            let underline = AnnotationKind::Primary.span(lead..lead + self.span.len().min(rest));
            group = group.element(Snippet::source(line).line_start(self.line).path(path).annotation(underline));
        } else {
            group = group.element(Origin::path(path).line(self.line).char_column(self.column));
        }
        let group = group.elements(self.hint.iter().map(|hint| Level::HELP.message(hint)));
        Renderer::plain().render(&[group])
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}: {}", self.line, self.column, self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, " ({hint})"))
    }
}

/// Findings in the order of the file. `Display` shows the errors alone, on one line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter()
    }

    pub fn errors(&self) -> impl Iterator<Item = &Diagnostic> {
        self.iter().filter(|diagnostic| diagnostic.is_error())
    }

    pub fn render(&self, path: &str, source: &str) -> String {
        self.iter().map(|diagnostic| diagnostic.render(path, source)).collect::<Vec<_>>().join("\n\n")
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.errors().map(Diagnostic::to_string).collect::<Vec<_>>().join("; "))
    }
}

impl std::error::Error for Diagnostics {}
