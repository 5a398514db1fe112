//! Builds the tree from the parser's events.
//!
//! Invariant: a copy is paid for before it is made, so nested aliases cannot exhaust memory.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::{Error, Kind, MAX_BYTES, MAX_COPIED, MAX_DEPTH, NODE_COST, Node, Scalar, decode, repair};

/// Parses one document. An empty one is a null node.
pub fn load(text: &str) -> Result<Node, Error> {
    if text.len() > MAX_BYTES {
        return Err(decode::too_large());
    }
    // The parser takes a NUL for the end of the file.
    if let Some(offset) = text.find(|c| c < ' ' && !matches!(c, '\n' | '\r' | '\t')) {
        return Err(Error::at(text, offset, format!("remove the control character U+{:04X}", text.as_bytes()[offset])));
    }
    let body = text.trim_start_matches('\u{feff}');
    let mark = text.len() - body.len();
    let (offsets, body): (_, String) =
        repair::repair(body).into_iter().map(|(offset, character)| (mark + offset, character)).unzip();
    let parser = Parser::new_from_str(&body);
    let mut builder = Builder { text, offsets, parser, anchors: HashMap::new(), copied: 0, scalars: Vec::new() };
    let root = builder.document();
    refuse_no_break_spaces(text, &builder.scalars)?;
    root
}

/// The parser takes one for part of a key. Further on in a scalar, it is just text.
fn refuse_no_break_spaces(text: &str, scalars: &[Range<usize>]) -> Result<(), Error> {
    let is_within_scalar =
        |offset| scalars[..scalars.partition_point(|span| span.start < offset)].last().is_some_and(|s| offset < s.end);
    let mut indenting = true;
    for (offset, character) in text.char_indices() {
        match character {
            '\n' | '\r' => indenting = true,
            ' ' | '\t' => {}
            '\u{a0}' if indenting && !is_within_scalar(offset) => {
                return Err(Error::at(text, offset, "this line is indented with a no-break space; use plain spaces"));
            }
            '\u{a0}' if follows_key(&text[..offset]) => {
                return Err(Error::at(text, offset, "a no-break space follows this key; use a plain space"));
            }
            _ => indenting = false,
        }
    }
    Ok(())
}

fn follows_key(before: &str) -> bool {
    let Some(key_end) = before.strip_suffix(':') else { return false };
    let indent = key_end.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let earlier = indent.trim_end_matches([' ', '-', '\u{feff}']);
    earlier.is_empty() || earlier.ends_with('\n')
}

struct Builder<'a> {
    text: &'a str,
    /// The byte offset of each character, since the parser counts characters.
    offsets: Vec<usize>,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    copied: usize,
    /// The spans of the scalars read so far.
    scalars: Vec<Range<usize>>,
}

impl<'a> Builder<'a> {
    fn document(&mut self) -> Result<Node, Error> {
        let mut root = Node { kind: Kind::Scalar(String::new(), Scalar::Null), tag: None, span: 0..0 };
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(root),
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, span) => match self.node(event, span.clone(), 0)? {
                    node if node.is_null() => {}
                    node if root.is_null() => root = node,
                    _ => return Err(self.error(&span, "a second document starts here; remove the `---` before it")),
                },
            }
        }
    }

    fn offset(&self, marker: &Marker) -> usize {
        self.offsets.get(marker.index()).copied().unwrap_or(self.text.len())
    }

    fn error(&self, span: &Range<usize>, message: impl Into<String>) -> Error {
        Error::at(self.text, span.start, message)
    }

    fn next(&mut self) -> Result<(Event<'a>, Range<usize>), Error> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                let start = self.offset(&span.start);
                Ok((event, start..self.offset(&span.end).max(start)))
            }
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Ok((Event::StreamEnd, self.text.len()..self.text.len())),
        }
    }

    fn syntax_error(&self, error: &ScanError) -> Error {
        let offset = self.offset(error.marker());
        let line = &self.text[self.text[..offset].rfind('\n').map_or(0, |at| at + 1)..];
        let advice = if line.trim_start_matches(' ').starts_with('\t') {
            "; indent with spaces, not tabs"
        } else if line.starts_with("```") {
            "; remove the Markdown fence"
        } else if self.text[..offset].lines().any(|line| line.trim_start().starts_with("//")) {
            "; comments start with `#`, not `//`"
        } else if error.info().contains("mapping values are not allowed") {
            "; check the indentation, and quote text that contains `: `"
        } else if error.info().contains("expect") {
            "; check the indentation and the quotes"
        } else {
            ""
        };
        Error::at(self.text, offset, format!("invalid YAML: {}{advice}", error.info()))
    }

    fn node(&mut self, event: Event<'a>, mut span: Range<usize>, depth: usize) -> Result<Node, Error> {
        self.check_depth(depth, &span)?;
        let (kind, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let original = self.anchors.get(&anchor).map(measure);
                let (cost, height) =
                    original.ok_or_else(|| self.error(&span, "this alias is inside its own anchor"))?;
                self.check_depth(depth + height, &span)?;
                self.pay(cost, &span)?;
                return Ok(self.anchors[&anchor].clone());
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.scalars.push(span.clone());
                let scalar = resolve(&text, style, tag.as_deref());
                (Kind::Scalar(text.into_owned(), scalar), anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (Kind::List(self.children(&mut span, depth)?), anchor, tag),
            Event::MappingStart(anchor, tag) => {
                let children = self.children(&mut span, depth)?;
                (Kind::Map(self.entries(children)?), anchor, tag)
            }
            _ => return Err(self.error(&span, "invalid YAML: a value is missing here")),
        };
        let tag = tag.filter(|tag| !tag.is_yaml_core_schema()).map(|tag| tag.to_string());
        let node = Node { kind, tag, span };
        if anchor != 0 {
            self.pay(measure(&node).0, &node.span)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn children(&mut self, span: &mut Range<usize>, depth: usize) -> Result<Vec<Node>, Error> {
        let mut children = Vec::new();
        loop {
            let (event, at) = self.next()?;
            span.end = span.end.max(at.end);
            if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
                return Ok(children);
            }
            children.push(self.node(event, at, depth + 1)?);
        }
    }

    fn entries(&self, children: Vec<Node>) -> Result<Vec<(Node, Node)>, Error> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        let mut children = children.into_iter();
        while let (Some(key), Some(value)) = (children.next(), children.next()) {
            let name = key.text().ok_or_else(|| self.error(&key.span, "a key must be text"))?;
            if self.text.get(key.span.clone()) == Some("<<") {
                for source in value.as_list().unwrap_or(std::slice::from_ref(&value)) {
                    let source =
                        source.as_map().ok_or_else(|| self.error(&key.span, "`<<` can only merge mappings"))?;
                    merged.extend_from_slice(source);
                }
            } else if seen.insert(name.to_owned()) {
                entries.push((key, value));
            } else {
                return Err(self.error(&key.span, format!("duplicate key `{name}`; remove or rename one of the two")));
            }
        }
        entries.extend(merged.into_iter().filter(|(key, _)| seen.insert(key.text().unwrap_or_default().to_owned())));
        Ok(entries)
    }

    fn check_depth(&self, depth: usize, span: &Range<usize>) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(self.error(span, format!("nested more deeply than the limit of {MAX_DEPTH} levels")));
        }
        Ok(())
    }

    fn pay(&mut self, cost: usize, span: &Range<usize>) -> Result<(), Error> {
        self.copied += cost;
        if self.copied > MAX_COPIED {
            return Err(self.error(span, format!("aliases expand past the limit of {} MiB", MAX_COPIED >> 20)));
        }
        Ok(())
    }
}

/// The cost of copying `node`, and the number of levels below it.
fn measure(node: &Node) -> (usize, usize) {
    let items = node.as_list().into_iter().flatten();
    let entries = node.as_map().into_iter().flatten().flat_map(|(key, value)| [key, value]);
    let own = NODE_COST + node.text().map_or(0, str::len) + node.tag.as_ref().map_or(0, String::len);
    items.chain(entries).map(measure).fold((own, 0), |sum, child| (sum.0 + child.0, sum.1.max(child.1 + 1)))
}

fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Scalar {
    if style != ScalarStyle::Plain || tag.is_some_and(|tag| !tag.is_yaml_core_schema() || tag.suffix == "str") {
        return Scalar::String;
    }
    match saphyr::Scalar::parse_from_cow(text.into()) {
        _ if text.is_empty() => Scalar::Null,
        saphyr::Scalar::Null => Scalar::Null,
        saphyr::Scalar::Boolean(value) => Scalar::Bool(value),
        saphyr::Scalar::Integer(value) => Scalar::Integer(value),
        saphyr::Scalar::FloatingPoint(value) => Scalar::Float(value.into_inner()),
        saphyr::Scalar::String(_) => Scalar::String,
    }
}
