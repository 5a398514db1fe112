//! The RSocket 1.0 frames that SDKs use, one to a WebSocket message.
//!
//! Invariant: any bytes give a frame or an error. Leases, resumption and fragments are refused by
//! name, never half understood.

use serde::Deserialize;

use super::Encoding;
use crate::codec::{Malformed, Reader};

const SETUP: u16 = 0x01;
const KEEPALIVE: u16 = 0x03;
const REQUEST_RESPONSE: u16 = 0x04;
const REQUEST_STREAM: u16 = 0x06;
const REQUEST_CHANNEL: u16 = 0x07;
const REQUEST_N: u16 = 0x08;
const CANCEL: u16 = 0x09;
const PAYLOAD: u16 = 0x0a;
const ERROR: u16 = 0x0b;

const METADATA: u16 = 0x100;
/// On SETUP it asks for resumption, on KEEPALIVE for a reply, and on a request it marks a fragment.
const RESUME_RESPOND_FOLLOWS: u16 = 0x80;
/// On SETUP it asks for leases, and on PAYLOAD it ends the stream.
const LEASE_COMPLETE: u16 = 0x40;
const NEXT: u16 = 0x20;

/// A frame from a client.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Setup {
        lifetime_ms: u32,
        metadata_encoding: Encoding,
        data_encoding: Encoding,
        metadata: &'a [u8],
    },
    RequestStream {
        stream: u32,
        credit: u32,
        metadata: &'a [u8],
        data: &'a [u8],
    },
    /// A kind of request that expects an answer, and that we do not serve.
    OtherRequest {
        stream: u32,
    },
    RequestN {
        stream: u32,
        credit: u32,
    },
    Keepalive {
        respond: bool,
        data: &'a [u8],
    },
    /// A CANCEL or an ERROR. On stream 0 it ends the connection.
    Cancel {
        stream: u32,
    },
    Ignored,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SetupMetadata {
    /// As in an `Authorization` header.
    pub token: Option<String>,
    pub user_agent: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct RequestMetadata {
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    InvalidSetup = 0x001,
    RejectedSetup = 0x003,
    Connection = 0x101,
    Application = 0x201,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("an RSocket frame is cut short")]
    Short,
    #[error("RSocket {0} not supported")]
    Unsupported(&'static str),
}

impl From<Malformed> for FrameError {
    fn from(_: Malformed) -> Self {
        Self::Short
    }
}

pub fn decode(bytes: &[u8]) -> Result<Frame<'_>, FrameError> {
    let mut reader = Reader(bytes);
    let stream = u31(&mut reader)?;
    let head = u16::from_be_bytes(reader.array()?);
    let has = |flag: u16| head & flag != 0;
    Ok(match head >> 10 {
        SETUP => {
            let [major, _minor] = [reader.array()?, reader.array()?].map(u16::from_be_bytes);
            if major != 1 {
                return Err(FrameError::Unsupported("versions other than 1 are"));
            }
            if has(RESUME_RESPOND_FOLLOWS) || has(LEASE_COMPLETE) {
                return Err(FrameError::Unsupported("resumption and leases are"));
            }
            let (_keepalive_ms, lifetime_ms) = (u31(&mut reader)?, u31(&mut reader)?);
            let (metadata_encoding, data_encoding) = (mime(&mut reader)?, mime(&mut reader)?);
            let metadata = metadata(&mut reader, has(METADATA))?;
            Frame::Setup { lifetime_ms, metadata_encoding, data_encoding, metadata }
        }
        REQUEST_STREAM if has(RESUME_RESPOND_FOLLOWS) => return Err(FrameError::Unsupported("fragments are")),
        REQUEST_STREAM => {
            let (credit, metadata) = (u31(&mut reader)?, metadata(&mut reader, has(METADATA))?);
            Frame::RequestStream { stream, credit, metadata, data: reader.0 }
        }
        REQUEST_RESPONSE | REQUEST_CHANNEL => Frame::OtherRequest { stream },
        REQUEST_N => Frame::RequestN { stream, credit: u31(&mut reader)? },
        KEEPALIVE => {
            reader.take(8)?;
            Frame::Keepalive { respond: has(RESUME_RESPOND_FOLLOWS), data: reader.0 }
        }
        CANCEL | ERROR => Frame::Cancel { stream },
        _ => Frame::Ignored,
    })
}

fn u31(reader: &mut Reader<'_>) -> Result<u32, Malformed> {
    Ok(u32::from_be_bytes(reader.array()?) & 0x7fff_ffff)
}

fn mime(reader: &mut Reader<'_>) -> Result<Encoding, FrameError> {
    let length = reader.byte()?;
    match reader.take(length.into())? {
        b"application/json" => Ok(Encoding::Json),
        b"application/bson" => Ok(Encoding::Bson),
        _ => Err(FrameError::Unsupported("MIME types other than application/json and application/bson are")),
    }
}

fn metadata<'a>(reader: &mut Reader<'a>, present: bool) -> Result<&'a [u8], Malformed> {
    let [high, middle, low] = if present { reader.array()? } else { [0; 3] };
    reader.take(u32::from_be_bytes([0, high, middle, low]) as usize)
}

fn frame(stream: u32, kind: u16, flags: u16, first: &[u8], second: &[u8]) -> Vec<u8> {
    [&stream.to_be_bytes()[..], &(kind << 10 | flags).to_be_bytes(), first, second].concat()
}

/// One BSON line. It costs one credit.
pub fn payload(stream: u32, line: &[u8]) -> Vec<u8> {
    frame(stream, PAYLOAD, NEXT, line, &[])
}

pub fn complete(stream: u32) -> Vec<u8> {
    frame(stream, PAYLOAD, LEASE_COMPLETE, &[], &[])
}

pub fn keepalive_reply(data: &[u8]) -> Vec<u8> {
    frame(0, KEEPALIVE, 0, &[0; 8], data)
}

pub fn error(stream: u32, code: ErrorCode, text: &str) -> Vec<u8> {
    frame(stream, ERROR, 0, &(code as u32).to_be_bytes(), text.as_bytes())
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    match decode(data) {
        Ok(Frame::Setup { metadata_encoding, metadata, .. }) => {
            let _ = super::decode_object::<SetupMetadata>(metadata_encoding, metadata);
        }
        Ok(Frame::RequestStream { metadata, data: body, .. }) => {
            assert!(metadata.len() + body.len() + 10 <= data.len())
        }
        Ok(Frame::Keepalive { data: echo, .. }) => assert_eq!(keepalive_reply(echo).len(), data.len()),
        _ => {}
    }
}
