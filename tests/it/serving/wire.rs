//! Clients that read only when a test tells them to, built on other decoders than the server's.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use bson::raw::{RawBsonRef, RawDocument};
use serde_json::Value;

use crate::support::replica::Replica;
use crate::support::*;

pub const BSON: &str = "application/vnd.powersync.bson-stream";

pub fn connect(service: &Service) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", service.port())).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub fn from_bson(bytes: &[u8]) -> Value {
    fn convert(value: RawBsonRef) -> Value {
        match value {
            RawBsonRef::Document(fields) => {
                fields.iter().map(Result::unwrap).map(|(key, value)| (key.as_str(), convert(value))).collect()
            }
            RawBsonRef::Array(items) => items.into_iter().map(|item| convert(item.unwrap())).collect(),
            RawBsonRef::String(text) => text.into(),
            RawBsonRef::Int32(number) => number.into(),
            RawBsonRef::Boolean(value) => value.into(),
            RawBsonRef::Null => Value::Null,
            other => panic!("some SDK would refuse {other:?}"),
        }
    }
    convert(RawBsonRef::Document(RawDocument::from_bytes(bytes).unwrap()))
}

/// A source of sync lines.
pub trait Lines {
    /// `None` is a clean end.
    fn line(&mut self) -> Option<Value>;

    /// Reads until a complete checkpoint meets the condition.
    fn sync(&mut self, replica: &mut Replica, condition: impl Fn(&Checkpoint) -> bool) -> Checkpoint {
        loop {
            let line = self.line().expect("the stream ended");
            if replica.apply(&line).unwrap().is_some() && condition(&replica.published) {
                return replica.published.clone();
            }
        }
    }

    fn rest(&mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.line()).collect()
    }
}

pub struct HttpStream {
    pub status: String,
    pub headers: HashMap<String, String>,
    body: Box<dyn BufRead>,
}

impl HttpStream {
    pub fn open(service: &Service, token: &str, body: &Value) -> Self {
        Self::open_with(service, "HTTP/1.1", token, body)
    }

    /// `version` may be followed by header lines.
    pub fn open_with(service: &Service, version: &str, token: &str, body: &Value) -> Self {
        let (mut socket, body) = (connect(service), body.to_string());
        let head = format!("POST /sync/stream {version}\r\nhost: test\r\nauthorization: Token {token}");
        socket.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
        let mut socket = BufReader::new(socket);
        let mut lines = socket.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = lines.next().unwrap();
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers: HashMap<_, _> = lines.filter_map(header).collect();
        let body: Box<dyn BufRead> = match headers.get("transfer-encoding") {
            Some(_) => Box::new(BufReader::new(Chunks { socket, left: Some(0) })),
            None => Box::new(socket),
        };
        let body: Box<dyn BufRead> = match headers.get("content-encoding").map(String::as_str) {
            Some("gzip") => Box::new(BufReader::new(Eager(flate2::write::GzDecoder::new(Vec::new()), body))),
            Some("zstd") => Box::new(BufReader::new(zstd::Decoder::with_buffer(body).unwrap())),
            _ => body,
        };
        Self { status, headers, body }
    }
}

impl Lines for HttpStream {
    fn line(&mut self) -> Option<Value> {
        if self.body.fill_buf().unwrap().is_empty() {
            return None;
        }
        let mut bytes = Vec::new();
        if self.headers["content-type"] == BSON {
            let mut length = [0; 4];
            self.body.read_exact(&mut length).unwrap();
            let mut rest = self.body.by_ref().take(u64::from(u32::from_le_bytes(length)) - 4);
            rest.read_to_end(&mut bytes).unwrap();
            Some(from_bson(&[&length, &bytes[..]].concat()))
        } else {
            self.body.read_until(b'\n', &mut bytes).unwrap();
            Some(serde_json::from_slice(&bytes).unwrap())
        }
    }
}

/// Hands out all that it can inflate before it waits for more, which flate2's readers do not.
struct Eager(flate2::write::GzDecoder<Vec<u8>>, Box<dyn BufRead>);

impl Read for Eager {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(decoder, input) = self;
        while decoder.get_ref().is_empty() {
            let bytes = input.fill_buf()?;
            if bytes.is_empty() {
                return decoder.try_finish().map(|()| 0);
            }
            let taken = decoder.write(bytes)?;
            input.consume(taken);
            decoder.flush()?;
        }
        let count = (&decoder.get_ref()[..]).read(buffer)?;
        decoder.get_mut().drain(..count);
        Ok(count)
    }
}

/// A chunked body. One that is cut short is an error.
struct Chunks {
    socket: BufReader<TcpStream>,
    /// Of this chunk; `None` after the last.
    left: Option<u64>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == Some(0) {
            let size = self.socket.by_ref().lines().find(|line| !line.as_ref().is_ok_and(String::is_empty));
            let size = u64::from_str_radix(&size.ok_or(io::ErrorKind::UnexpectedEof)??, 16).unwrap();
            self.left = Some(size).filter(|&size| size > 0);
        }
        let Some(left) = &mut self.left else { return Ok(0) };
        let count = self.socket.by_ref().take(*left).read(buffer)?;
        *left -= count as u64;
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }
}
