//! The grammar of expressions.
//!
//! Invariant: the order of [`Level`] is the language's precedence, and operators associate to the left.

use sqlparser::tokenizer::Token;

use super::tokens::{Parsed, Parser, error, too_deep};
use super::{Kind, MAX_DEPTH, Node};
use crate::rules::expr::{Function, Literal, Type};

/// Loosest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Any,
    Or,
    And,
    Not,
    Equality,
    Is,
    Comparison,
    Between,
    In,
    Sum,
    Product,
    Sign,
    Postfix,
}

/// Words that cannot start a value. Others, such as `end` or `order`, may name a column.
const RESERVED: &[&str] = &[
    "select", "from", "where", "and", "or", "as", "on", "join", "in", "is", "when", "then", "else", "with", "distinct",
];

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Parsed<Node> {
        self.above(Level::Any)
    }

    /// An expression whose operators all bind more tightly than `floor`.
    fn above(&mut self, floor: Level) -> Parsed<Node> {
        self.nested(|parser| {
            let mut left = parser.operand()?;
            while let Some((level, function)) = parser.next_operator().filter(|(level, _)| *level > floor) {
                left = parser.infix(left, level, function)?;
            }
            Ok(left)
        })
    }

    fn node(&self, start: usize, kind: Kind) -> Parsed<Node> {
        let mut node = Node { kind, span: self.since(start), parenthesised: false, height: 0 };
        node.height = 1 + match &node.kind {
            Kind::Subquery(select) => select.height(),
            _ => node.children().iter().map(|child| child.height).max().unwrap_or(0),
        };
        if node.height > MAX_DEPTH { too_deep(node.span) } else { Ok(node) }
    }

    fn operator(&self, start: usize, function: Function, operands: Vec<Node>) -> Parsed<Node> {
        self.node(start, Kind::Operator(function, operands))
    }

    fn literal(&self, start: usize, literal: Literal) -> Parsed<Node> {
        self.node(start, Kind::Literal(literal))
    }

    fn next_operator(&self) -> Option<(Level, Function)> {
        Some(match self.peek(0) {
            Token::Eq => (Level::Equality, Function::Equal),
            Token::Neq => (Level::Equality, Function::NotEqual),
            Token::Lt => (Level::Comparison, Function::Less),
            Token::LtEq => (Level::Comparison, Function::LessOrEqual),
            Token::Gt => (Level::Comparison, Function::Greater),
            Token::GtEq => (Level::Comparison, Function::GreaterOrEqual),
            Token::Plus => (Level::Sum, Function::Add),
            Token::Minus => (Level::Sum, Function::Subtract),
            Token::StringConcat => (Level::Sum, Function::Concat),
            Token::Overlap => (Level::Sum, Function::Overlap),
            Token::Ampersand => (Level::Sum, Function::BitAnd),
            Token::Mul => (Level::Product, Function::Multiply),
            Token::Div => (Level::Product, Function::Divide),
            Token::Mod => (Level::Product, Function::Remainder),
            Token::Arrow => (Level::Postfix, Function::Arrow { as_json: true, fixed: true }),
            Token::LongArrow => (Level::Postfix, Function::Arrow { as_json: false, fixed: true }),
            Token::DoubleColon => (Level::Postfix, Function::Cast(Type::Text)),
            _ => match (self.word(0).as_str(), self.word(1).as_str()) {
                ("or", _) => (Level::Or, Function::Or),
                ("and", _) => (Level::And, Function::And),
                ("is" | "isnull" | "notnull", _) => (Level::Is, Function::IsNull),
                ("between", _) | ("not", "between") => (Level::Between, Function::Between),
                ("in", _) | ("not", "in") => (Level::In, Function::InJson),
                ("like" | "ilike", _) | ("not", "like" | "ilike") => (Level::In, Function::Like),
                _ => return None,
            },
        })
    }

    fn infix(&mut self, left: Node, level: Level, function: Function) -> Parsed<Node> {
        let start = left.span.start;
        let mut negated = self.eat_word("not");
        let word = self.word(0);
        self.advance();
        let node = match function {
            Function::Cast(_) => self.cast(start, left),
            Function::Like => self.like(left, word == "ilike"),
            Function::Arrow { .. } => self.arrow(left, function),
            Function::IsNull => {
                negated = word == "notnull" || word == "is" && self.eat_word("not");
                let test = if word == "is" { self.test()? } else { function };
                self.operator(start, test, vec![left])
            }
            _ => self.binary(left, level, function, &word),
        }?;
        if negated { self.operator(start, Function::Not, vec![node]) } else { Ok(node) }
    }

    fn binary(&mut self, left: Node, level: Level, function: Function, word: &str) -> Parsed<Node> {
        let start = left.span.start;
        let mut operands = vec![left, self.above(level)?];
        if function == Function::Between {
            self.expect_word("and")?;
            operands.push(self.above(level)?);
        }
        // A long run of AND or OR is one wide node, not a deep one.
        while matches!(function, Function::And | Function::Or) && self.eat_word(word) {
            operands.push(self.above(level)?);
        }
        self.operator(start, function, operands)
    }

    fn test(&mut self) -> Parsed<Function> {
        let tests = [("null", Function::IsNull), ("true", Function::IsTrue), ("false", Function::IsFalse)];
        match tests.into_iter().find(|(word, _)| self.eat_word(word)) {
            Some((_, test)) => Ok(test),
            None => self.unexpected("NULL, TRUE or FALSE"),
        }
    }

    fn arrow(&mut self, left: Node, function: Function) -> Parsed<Node> {
        let path = self.above(Level::Postfix)?;
        if !matches!(path.kind, Kind::Literal(Literal::Text(_) | Literal::Integer(_))) {
            return error(path.span, "a JSON key must be a literal here", "write it in single quotes, as in ->> 'key'");
        }
        self.operator(left.span.start, function, vec![left, path])
    }

    fn like(&mut self, left: Node, ignores_case: bool) -> Parsed<Node> {
        let start = left.span.start;
        let mut operands = vec![left, self.above(Level::In)?];
        if ignores_case {
            let lower = |node: Node| self.operator(node.span.start, Function::Lower, vec![node]);
            operands = operands.into_iter().map(lower).collect::<Parsed<_>>()?;
        }
        let escape =
            if self.eat_word("escape") { self.operand()? } else { self.literal(start, Literal::Text("\\".into()))? };
        if !matches!(&escape.kind, Kind::Literal(Literal::Text(text)) if text.chars().count() <= 1) {
            return error(escape.span, "ESCAPE takes one character", "write it in single quotes, as in ESCAPE '!'");
        }
        operands.push(escape);
        self.operator(start, Function::Like, operands)
    }

    /// Reads the name of a type, and casts `value` to it.
    fn cast(&mut self, start: usize, value: Node) -> Parsed<Node> {
        let name_start = self.here().start;
        let name = self.name("a type")?;
        let is_varchar = name == "varchar" || name == "character" && self.eat_word("varying");
        let target = match name.as_str() {
            _ if is_varchar => Type::Text,
            "text" => Type::Text,
            "integer" | "int" | "int2" | "int4" | "int8" | "smallint" | "bigint" => Type::Integer,
            "real" | "float" | "float8" => Type::Real,
            "double" if self.eat_word("precision") => Type::Real,
            "numeric" => Type::Numeric,
            "blob" => Type::Blob,
            "boolean" | "bool" => Type::Boolean,
            "uuid" => Type::Uuid,
            _ => {
                let hint =
                    "cast to text, integer, real, numeric, blob, boolean or uuid; JSON and times are text already";
                return error(self.since(name_start), format!("cannot cast to `{name}`"), hint);
            }
        };
        let cast = self.operator(start, Function::Cast(target), vec![value])?;
        // As in SQLite, a precision and a scale have no effect.
        if target == Type::Numeric && self.eat(&Token::LParen) {
            self.number(start, "")?;
            if self.eat(&Token::Comma) {
                self.number(start, "")?;
            }
            self.expect(&Token::RParen)?;
            return Ok(Node { span: self.since(start), ..cast });
        }
        if !is_varchar || !self.eat(&Token::LParen) {
            return Ok(cast);
        }
        let length = self.number(self.here().start, "")?;
        self.expect(&Token::RParen)?;
        self.operator(start, Function::Substring, vec![cast, self.literal(start, Literal::Integer(1))?, length])
    }

    fn operand(&mut self) -> Parsed<Node> {
        let start = self.here().start;
        match self.peek(0) {
            Token::Number(..) => self.number(start, ""),
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => {
                let literal = Literal::Text(text.clone());
                self.advance();
                self.literal(start, literal)
            }
            Token::Minus | Token::Plus => self.signed(start),
            Token::LParen => self.parenthesised(start),
            Token::Word(_) => self.word_operand(start),
            _ => self.unexpected("a value"),
        }
    }

    fn number(&mut self, start: usize, sign: &str) -> Parsed<Node> {
        let Token::Number(digits, false) = self.peek(0) else { return self.unexpected("a number") };
        let text = format!("{sign}{digits}");
        let real = || text.parse::<f64>().ok().map(|real| Literal::Real(real.to_bits()));
        let Some(literal) = text.parse().ok().map(Literal::Integer).or_else(real) else {
            return self.unexpected("a number");
        };
        self.advance();
        self.literal(start, literal)
    }

    fn signed(&mut self, start: usize) -> Parsed<Node> {
        let is_minus = *self.peek(0) == Token::Minus;
        self.advance();
        if is_minus && matches!(self.peek(0), Token::Number(..)) {
            return self.number(start, "-");
        }
        let value = self.above(Level::Sign)?;
        if !is_minus {
            return Ok(Node { span: self.since(start), ..value });
        }
        self.operator(start, Function::Subtract, vec![self.literal(start, Literal::Integer(0))?, value])
    }

    fn parenthesised(&mut self, start: usize) -> Parsed<Node> {
        self.advance();
        if self.word(0) == "select" {
            let select = Box::new(self.select()?);
            self.expect(&Token::RParen)?;
            return self.node(start, Kind::Subquery(select));
        }
        match <[Node; 1]>::try_from(self.list(&Token::RParen)?) {
            Ok([inner]) => Ok(Node { span: self.since(start), parenthesised: true, ..inner }),
            Err(items) => self.node(start, Kind::List(items)),
        }
    }

    /// Values between commas, up to and including `close`.
    fn list(&mut self, close: &Token) -> Parsed<Vec<Node>> {
        let mut items = Vec::new();
        while self.peek(0) != close && items.is_empty() || !items.is_empty() && self.eat(&Token::Comma) {
            items.push(self.expression()?);
        }
        self.expect(close)?;
        Ok(items)
    }

    fn word_operand(&mut self, start: usize) -> Parsed<Node> {
        let word = self.word(0);
        let (opens, is_prefix) = (*self.peek(1) == Token::LParen, *self.peek(1) == Token::Period);
        if RESERVED.contains(&word.as_str()) || word == "exists" && opens {
            return self.unexpected("a value");
        }
        let name = self.name("a value")?;
        match word.as_str() {
            _ if is_prefix => self.reference(start, name),
            "null" => self.literal(start, Literal::Null),
            "true" | "false" => self.literal(start, Literal::Integer((word == "true").into())),
            "not" => self.above(Level::Not).and_then(|value| self.operator(start, Function::Not, vec![value])),
            "case" => self.case(start),
            "cast" if self.eat(&Token::LParen) => self.cast_call(start),
            "row" if self.eat(&Token::LParen) => {
                self.list(&Token::RParen).and_then(|all| self.node(start, Kind::List(all)))
            }
            "array" if self.eat(&Token::LBracket) => {
                self.list(&Token::RBracket).and_then(|all| self.node(start, Kind::List(all)))
            }
            // These look like columns, and as missing columns they would silently be NULL.
            "current_timestamp" | "current_date" | "current_time" | "localtime" | "localtimestamp" | "current_user" => {
                self.node(start, Kind::Call { prefix: None, name, args: Vec::new() })
            }
            _ => self.reference(start, name),
        }
    }

    fn cast_call(&mut self, start: usize) -> Parsed<Node> {
        let value = self.expression()?;
        self.expect_word("as")?;
        let cast = self.cast(start, value)?;
        self.expect(&Token::RParen)?;
        Ok(Node { span: self.since(start), ..cast })
    }

    /// A column or a call, whose first name has been read.
    fn reference(&mut self, start: usize, mut name: String) -> Parsed<Node> {
        let mut prefix = None;
        // In `schema.table.column` the table's name is enough.
        for _ in 0..2 {
            if self.eat(&Token::Period) {
                prefix = Some(std::mem::replace(&mut name, self.name("a column")?));
            }
        }
        if !self.eat(&Token::LParen) {
            return self.node(start, Kind::Column { table: prefix, name });
        }
        let args = if name == "substring" {
            self.substring_arguments()?
        } else if name == "count" && self.eat(&Token::Mul) {
            self.expect(&Token::RParen).map(|()| Vec::new())?
        } else {
            self.list(&Token::RParen)?
        };
        self.node(start, Kind::Call { prefix, name, args })
    }

    /// `(t, 1, 2)` or `(t FROM 1 FOR 2)`.
    fn substring_arguments(&mut self) -> Parsed<Vec<Node>> {
        let mut args = vec![self.expression()?];
        while self.eat(&Token::Comma) || self.eat_word(if args.len() == 1 { "from" } else { "for" }) {
            args.push(self.expression()?);
        }
        self.expect(&Token::RParen)?;
        Ok(args)
    }

    fn case(&mut self, start: usize) -> Parsed<Node> {
        let (function, mut operands) = if self.word(0) == "when" {
            (Function::Case, Vec::new())
        } else {
            (Function::CaseOf, vec![self.expression()?])
        };
        self.expect_word("when")?;
        loop {
            operands.push(self.expression()?);
            self.expect_word("then")?;
            operands.push(self.expression()?);
            if !self.eat_word("when") {
                break;
            }
        }
        operands.push(if self.eat_word("else") { self.expression()? } else { self.literal(start, Literal::Null)? });
        self.expect_word("end")?;
        self.operator(start, function, operands)
    }
}
