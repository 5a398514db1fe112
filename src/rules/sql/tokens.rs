//! A cursor over a query's tokens, and the errors for tokens that are out of place.
//!
//! Invariant: the last token is the end of the text, and the cursor never moves past it.

use sqlparser::dialect::Dialect;
use sqlparser::tokenizer::{Location, Token, Tokenizer, Whitespace};

use super::{MAX_DEPTH, Span, SyntaxError};

pub type Parsed<T> = Result<T, SyntaxError>;

const LONGEST_NAME: usize = 255;

/// What word processors and web pages put into pasted text.
const CURLY_QUOTES: [char; 4] = ['‘', '’', '“', '”'];
const INVISIBLE: [char; 3] = ['\u{200b}', '\u{2060}', '\u{feff}'];

#[derive(Debug)]
struct SyncSql;

impl Dialect for SyncSql {
    fn is_identifier_start(&self, c: char) -> bool {
        let foreign = !c.is_ascii() && !c.is_whitespace() && !CURLY_QUOTES.contains(&c) && !INVISIBLE.contains(&c);
        c.is_ascii_alphabetic() || c == '_' || foreign
    }

    fn is_identifier_part(&self, c: char) -> bool {
        self.is_identifier_start(c) || c.is_ascii_digit() || c == '$'
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '"'
    }

    fn supports_nested_comments(&self) -> bool {
        true
    }

    fn supports_string_escape_constant(&self) -> bool {
        true
    }
}

pub struct Parser<'a> {
    text: &'a str,
    tokens: Vec<(Token, Span)>,
    line_comments: Vec<Span>,
    at: usize,
    depth: usize,
}

pub fn error<T>(span: Span, message: impl Into<String>, hint: impl Into<String>) -> Parsed<T> {
    Err(SyntaxError { span, message: message.into(), hint: hint.into() })
}

pub fn too_deep<T>(span: Span) -> Parsed<T> {
    error(
        span,
        format!("the query nests more deeply than the limit of {MAX_DEPTH} levels"),
        "split it into simpler queries",
    )
}

/// Each `--` comment, or none if the text has no tokens.
pub fn line_comments(text: &str) -> Vec<Span> {
    Parser::new(text).map(|parser| parser.line_comments).unwrap_or_default()
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Parsed<Self> {
        // The tokenizer counts lines and characters, and only ever moves forward.
        let (mut characters, mut here) = (text.chars(), Location::new(1, 1));
        let mut offset = |place: Location| {
            while here < place
                && let Some(character) = characters.next()
            {
                here = if character == '\n' {
                    Location::new(here.line + 1, 1)
                } else {
                    Location::new(here.line, here.column + 1)
                };
            }
            text.len() - characters.as_str().len()
        };
        let (mut tokens, mut line_comments) = (Vec::new(), Vec::new());
        match Tokenizer::new(&SyncSql, text).tokenize_with_location() {
            Ok(all) => {
                for token in all {
                    let span = offset(token.span.start)..offset(token.span.end);
                    match token.token {
                        Token::Whitespace(Whitespace::SingleLineComment { .. }) => line_comments.push(span),
                        Token::Whitespace(_) => {}
                        other => tokens.push((other, span)),
                    }
                }
            }
            Err(fault) => {
                let start = offset(fault.location);
                return error(start..text.len(), fault.message.to_lowercase(), "close every quote and comment");
            }
        }
        let end = tokens.last().map_or(0, |(_, span)| span.end);
        tokens.push((Token::EOF, end..end));
        Ok(Parser { text, tokens, line_comments, at: 0, depth: 0 })
    }

    pub fn peek(&self, ahead: usize) -> &Token {
        self.tokens.get(self.at + ahead).map_or(&Token::EOF, |(token, _)| token)
    }

    /// The span of the next token.
    pub fn here(&self) -> Span {
        self.tokens[self.at].1.clone()
    }

    /// From `start` to the end of the last token taken.
    pub fn since(&self, start: usize) -> Span {
        start..self.at.checked_sub(1).map_or(start, |last| self.tokens[last].1.end)
    }

    pub fn advance(&mut self) {
        self.at = (self.at + 1).min(self.tokens.len() - 1);
    }

    /// The token in lower case, if it is an unquoted word, else the empty text.
    pub fn word(&self, ahead: usize) -> String {
        match self.peek(ahead) {
            Token::Word(word) if word.quote_style.is_none() => word.value.to_ascii_lowercase(),
            _ => String::new(),
        }
    }

    pub fn eat(&mut self, token: &Token) -> bool {
        (self.peek(0) == token).then(|| self.advance()).is_some()
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        (self.word(0) == word).then(|| self.advance()).is_some()
    }

    pub fn expect(&mut self, token: &Token) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { self.unexpected(&format!("`{token}`")) }
    }

    pub fn expect_word(&mut self, word: &str) -> Parsed<()> {
        if self.eat_word(word) { Ok(()) } else { self.unexpected(&word.to_uppercase()) }
    }

    pub fn name(&mut self, expected: &str) -> Parsed<String> {
        let name = match self.peek(0) {
            Token::Word(word) if word.quote_style.is_some() => word.value.clone(),
            Token::Word(_) => self.word(0),
            _ => return self.unexpected(expected),
        };
        if name.len() > LONGEST_NAME {
            return error(
                self.here(),
                format!("a name is limited to {LONGEST_NAME} bytes"),
                "put text in single quotes",
            );
        }
        self.advance();
        Ok(name)
    }

    /// Runs one level of recursion, within the limit.
    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= MAX_DEPTH {
            return too_deep(self.here());
        }
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        result
    }

    /// Names the feature if the next token starts one that sync queries lack.
    pub fn unexpected<T>(&self, expected: &str) -> Parsed<T> {
        let found = &self.text[self.here()];
        let on_client = "sync the rows as they are, and do this in the client's own query";
        let inner = "use JOIN ... ON; for rows without a match, sync each table with a query of its own";
        let (feature, hint) = match found.to_ascii_lowercase().as_str() {
            "order" => ("ORDER BY", on_client),
            "group" => ("GROUP BY", on_client),
            "having" => ("HAVING", on_client),
            "limit" | "offset" | "fetch" => ("limiting the number of rows", "narrow the rows with WHERE"),
            "over" | "window" | "filter" => ("a window or aggregate function", on_client),
            "union" | "intersect" | "except" => ("combining queries", "list each query separately, or use OR and AND"),
            "with" => ("WITH inside a query", "put the subquery under `with:` in the YAML"),
            "left" | "right" | "full" | "outer" => ("an outer join", inner),
            "cross" | "natural" | "using" => ("this kind of join", "use JOIN ... ON a.x = b.y"),
            "exists" => ("EXISTS", "write `x IN (SELECT y FROM ...)`"),
            "distinct" => ("DISTINCT in this place", "use `=` and IS NULL"),
            "==" => ("`==`", "use `=`"),
            "`" => ("quoting with backticks", "use double quotes"),
            _ if matches!(self.peek(0), Token::Placeholder(_)) => {
                ("a placeholder", "read values from the request, as in auth.user_id()")
            }
            _ if found.starts_with(CURLY_QUOTES) => ("a curly quote", "use ' around text and \" around names"),
            _ if found.starts_with(INVISIBLE) => ("an invisible character", "delete it, or type the line again"),
            "" => return error(self.here(), format!("expected {expected}, but the query ends"), "finish the query"),
            _ => {
                let hint = "a query is `SELECT columns FROM table [JOIN ...] [WHERE condition]`";
                return error(self.here(), format!("expected {expected}, found `{found}`"), hint);
            }
        };
        error(self.here(), format!("{feature} is not supported"), hint)
    }
}
